"""The three FP8 products of a layer: output, input gradient and weight gradient.

Each product sums over a different axis, and scales run along the summed axis. So a tensor that
takes part in two products is quantized in both orientations, from one read.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import octile
from octile.nn._training.bf16_gradient import bf16_weight_gradient
from octile.nn._training.extras import Extras
from octile.nn._training.group_sums import group_sums
from octile.nn._training.operands import Pair, with_quantizers_pitch
from octile.nn._weights.format import WEIGHT_BLOCK


def _product(
    rows: Pair,
    weight: Pair,
    bias: Tensor | None,
    offsets: Tensor | None,
    dtype: torch.dtype,
    constant_weights: bool = False,
) -> Tensor:
    if offsets is None:
        return octile.gemm(rows, weight, bias, out_dtype=dtype, constant_weights=constant_weights)
    return octile.grouped_gemm(
        rows, weight, bias, out_dtype=dtype, offsets=offsets, constant_weights=constant_weights
    )


def _weight_gradient(grad_t: Pair, x_t: Pair, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    if offsets is None:
        return octile.gemm(grad_t, x_t, out_dtype=dtype)
    return octile.grouped_wgrad(grad_t, x_t, out_dtype=dtype, offsets=offsets)


def _add_weight_gradient(grad_t: Pair, x_t: Pair, offsets: Tensor | None, total: Tensor) -> None:
    if offsets is None:
        octile.gemm(grad_t, x_t, out=total, accumulate=True)
    else:
        octile.grouped_wgrad(grad_t, x_t, out=total, accumulate=True, offsets=offsets)


def _bias_gradient(grad: Tensor, offsets: Tensor | None) -> Tensor:
    return grad.sum(0, dtype=torch.float32) if offsets is None else group_sums(grad, offsets)


def _quantize_gradient(
    grad: Tensor, offsets: Tensor | None, direct: bool, transposed: bool, power_of_two: bool
) -> tuple[Pair | None, Pair | None]:
    if direct and transposed:
        return octile.quantize_with_transpose(grad, power_of_two=power_of_two, offsets=offsets)
    if transposed:
        return None, octile.quantize_transposed(grad, power_of_two=power_of_two, offsets=offsets)
    return (octile.quantize(grad, power_of_two=power_of_two) if direct else None), None


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        offsets: Tensor | None,
        dtype: torch.dtype,
        power_of_two: bool,
        extras: Extras | None,
    ) -> Tensor:
        wants_x_grad, wants_weight_grad = ctx.needs_input_grad[:2]
        operands, in_bf16, main_grad = (None, False, None) if extras is None else extras
        if not wants_weight_grad:
            in_bf16, main_grad = False, None
        x_t: tuple[Tensor | None, Tensor | None] = (x.bfloat16() if in_bf16 else None, None)
        weight_t: Pair | tuple[None, None] = (None, None)
        weight_q: Pair

        if scales is not None:
            weight_q, weight_t = (weight, scales), (weight.mT, scales.mT)
        elif operands is not None:
            weight_q, weight_t = operands[0], operands[1] if wants_x_grad else weight_t
        elif wants_x_grad:
            weight_q, weight_t = octile.quantize_with_transpose(
                weight, WEIGHT_BLOCK, power_of_two=power_of_two
            )
        else:
            weight_q = octile.quantize(weight, WEIGHT_BLOCK, power_of_two=power_of_two)

        if wants_weight_grad and not in_bf16:
            x_q, x_t = octile.quantize_with_transpose(x, power_of_two=power_of_two, offsets=offsets)
        else:
            x_q = octile.quantize(x, power_of_two=power_of_two)

        ctx.save_for_backward(*x_t, *weight_t, offsets)
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        ctx.settings = power_of_two, in_bf16, operands is not None, main_grad
        return _product(x_q, weight_q, bias, offsets, dtype, scales is not None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_t, x_t_scales, weight_t, weight_t_scales, offsets = ctx.saved_tensors
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        power_of_two, in_bf16, had_operands, main_grad = ctx.settings
        wants_x_grad, wants_weight_grad, _, wants_bias_grad = ctx.needs_input_grad[:4]
        x_grad = weight_grad = bias_grad = None

        if wants_bias_grad:
            bias_grad = _bias_gradient(grad, offsets).to(bias_dtype)
        grad_q, grad_t = _quantize_gradient(
            grad, offsets, wants_x_grad, wants_weight_grad and not in_bf16, power_of_two
        )
        if grad_q is not None:
            weight_t = with_quantizers_pitch(weight_t) if had_operands else weight_t
            x_grad = _product(grad_q, (weight_t, weight_t_scales), None, offsets, x_dtype)
        del grad_q  # lowers the peak: the weight gradient is yet to be allocated
        if main_grad is not None and (total := main_grad.target()) is not None:
            if grad_t is not None:
                _add_weight_gradient(grad_t, (x_t, x_t_scales), offsets, total)
            else:
                total.add_(bf16_weight_gradient(grad, x_t, offsets))
            weight_grad = main_grad.placeholder(total, weight_dtype)
        elif grad_t is not None:
            weight_grad = _weight_gradient(grad_t, (x_t, x_t_scales), offsets, weight_dtype)
        elif in_bf16:  # `x_t` is then the input itself
            weight_grad = bf16_weight_gradient(grad, x_t, offsets).to(weight_dtype)
        return x_grad, weight_grad, None, bias_grad, None, None, None, None


def wants_gradients() -> bool:
    """`torch.jit.trace` cannot see into an autograd function, so it is given the products alone."""
    return torch.is_grad_enabled() and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    offsets: Tensor | None,
    dtype: torch.dtype,
    power_of_two: bool,
    extras: Extras | None,
) -> Tensor:
    """`x @ weight.T + bias` for `x` `[..., K]`, by groups of rows if there are `offsets`.

    `weight` is e4m3 with `scales`, or else a master weight. That is quantized on every call, so
    that it is never stale, unless `extras` have it in FP8.
    """
    if x.ndim > 1 and not wants_gradients():
        if scales is not None:
            operand = weight, scales
        elif extras is not None and extras.operands is not None:
            operand = extras.operands[0]
        else:
            operand = octile.quantize(weight, WEIGHT_BLOCK, power_of_two=power_of_two)
        if offsets is None:
            return octile.gemm(x, operand, bias, out_dtype=dtype, power_of_two=power_of_two)
        rows = octile.quantize(x, power_of_two=power_of_two)
        return _product(rows, operand, bias, offsets, dtype, scales is not None)
    leading = x.shape[:-1]
    matrix = x if x.ndim == 2 else x.reshape(math.prod(leading), x.shape[-1])
    y: Tensor = _Fp8Linear.apply(matrix, weight, scales, bias, offsets, dtype, power_of_two, extras)  # type: ignore[no-untyped-call]
    return y if x.ndim == 2 else y.view(*leading, y.shape[1])
