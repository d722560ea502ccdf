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
from octile.nn._weights.format import WEIGHT_BLOCK

_Pair = tuple[Tensor, Tensor]


def _product(
    rows: _Pair,
    weight: _Pair,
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


def _weight_gradient(
    grad_t: _Pair, x_t: _Pair, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if offsets is None:
        return octile.gemm(grad_t, x_t, out_dtype=dtype)
    return octile.grouped_wgrad(grad_t, x_t, out_dtype=dtype, offsets=offsets)


def _bias_gradient(grad: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return grad.sum(0, dtype=torch.float32)
    rows = torch.arange(grad.shape[0], dtype=offsets.dtype, device=grad.device)
    groups = torch.bucketize(rows, offsets.contiguous(), right=True)
    # The extra sum collects the rows past the last group.
    sums = grad.new_zeros((offsets.shape[0] + 1, grad.shape[1]), dtype=torch.float32)
    return sums.index_add_(0, groups, grad.float())[:-1]


def _quantize_gradient(
    grad: Tensor, offsets: Tensor | None, direct: bool, transposed: bool, power_of_two: bool
) -> tuple[_Pair | None, _Pair | None]:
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
    ) -> Tensor:
        wants_x_grad, wants_weight_grad = ctx.needs_input_grad[:2]
        x_t: _Pair | tuple[None, None] = (None, None)
        weight_t: _Pair | tuple[None, None] = (None, None)
        weight_q: _Pair

        if scales is not None:
            weight_q, weight_t = (weight, scales), (weight.mT, scales.mT)
        elif wants_x_grad:
            weight_q, weight_t = octile.quantize_with_transpose(
                weight, WEIGHT_BLOCK, power_of_two=power_of_two
            )
        else:
            weight_q = octile.quantize(weight, WEIGHT_BLOCK, power_of_two=power_of_two)

        if wants_weight_grad:
            x_q, x_t = octile.quantize_with_transpose(x, power_of_two=power_of_two, offsets=offsets)
        else:
            x_q = octile.quantize(x, power_of_two=power_of_two)

        ctx.save_for_backward(*x_t, *weight_t, offsets)
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        ctx.power_of_two = power_of_two
        return _product(x_q, weight_q, bias, offsets, dtype, scales is not None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_t, x_t_scales, weight_t, weight_t_scales, offsets = ctx.saved_tensors
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        wants_x_grad, wants_weight_grad, _, wants_bias_grad = ctx.needs_input_grad[:4]
        x_grad = weight_grad = bias_grad = None

        if wants_bias_grad:
            bias_grad = _bias_gradient(grad, offsets).to(bias_dtype)
        grad_q, grad_t = _quantize_gradient(
            grad, offsets, wants_x_grad, wants_weight_grad, ctx.power_of_two
        )
        if grad_q is not None:
            x_grad = _product(grad_q, (weight_t, weight_t_scales), None, offsets, x_dtype)
        del grad_q  # lowers the peak: the weight gradient is yet to be allocated
        if grad_t is not None:
            weight_grad = _weight_gradient(grad_t, (x_t, x_t_scales), offsets, weight_dtype)
        return x_grad, weight_grad, None, bias_grad, None, None, None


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
) -> Tensor:
    """`x @ weight.T + bias` for `x` `[..., K]`, by groups of rows if there are `offsets`.

    `weight` is e4m3 with `scales`, or else a master weight. That is quantized on every call, since
    no cache could see all the ways to change it (`weight.data`, fused optimizers, collectives).
    """
    if x.ndim > 1 and not wants_gradients():
        if scales is None:
            operand: _Pair = octile.quantize(weight, WEIGHT_BLOCK, power_of_two=power_of_two)
        else:
            operand = weight, scales
        if offsets is None:
            return octile.gemm(x, operand, bias, out_dtype=dtype, power_of_two=power_of_two)
        rows = octile.quantize(x, power_of_two=power_of_two)
        return _product(rows, operand, bias, offsets, dtype, scales is not None)
    leading = x.shape[:-1]
    matrix = x if x.ndim == 2 else x.reshape(math.prod(leading), x.shape[-1])
    y: Tensor = _Fp8Linear.apply(matrix, weight, scales, bias, offsets, dtype, power_of_two)  # type: ignore[no-untyped-call]
    return y if x.ndim == 2 else y.view(*leading, y.shape[1])
