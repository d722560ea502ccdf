"""The three FP8 products of a layer: output, input gradient and weight gradient.

Each product sums over a different axis, and scales run along the summed axis. So a tensor that
takes part in two products is quantized in both orientations, from one read.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import octile

WEIGHT_BLOCK = (128, 128)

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
    grad: Tensor, offsets: Tensor | None, direct: bool, transposed: bool
) -> tuple[_Pair | None, _Pair | None]:
    if direct and transposed:
        return octile.quantize_with_transpose(grad, offsets=offsets)
    if transposed:
        return None, octile.quantize_transposed(grad, offsets=offsets)
    return (octile.quantize(grad) if direct else None), None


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
    ) -> Tensor:
        wants_x_grad, wants_weight_grad = ctx.needs_input_grad[:2]
        x_t: _Pair | tuple[None, None] = (None, None)
        weight_t: _Pair | tuple[None, None] = (None, None)
        weight_q: _Pair

        if scales is not None:
            weight_q, weight_t = (weight, scales), (weight.mT, scales.mT)
        elif wants_x_grad:
            weight_q, weight_t = octile.quantize_with_transpose(weight, WEIGHT_BLOCK)
        else:
            weight_q = octile.quantize(weight, WEIGHT_BLOCK)

        if wants_weight_grad:
            x_q, x_t = octile.quantize_with_transpose(x, offsets=offsets)
        else:
            x_q = octile.quantize(x)

        ctx.save_for_backward(*x_t, *weight_t, offsets)
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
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
        grad_q, grad_t = _quantize_gradient(grad, offsets, wants_x_grad, wants_weight_grad)
        if grad_q is not None:
            x_grad = _product(grad_q, (weight_t, weight_t_scales), None, offsets, x_dtype)
        del grad_q  # lowers the peak: the weight gradient is yet to be allocated
        if grad_t is not None:
            weight_grad = _weight_gradient(grad_t, (x_t, x_t_scales), offsets, weight_dtype)
        return x_grad, weight_grad, None, bias_grad, None, None


def output_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def fp8_linear(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, offsets: Tensor | None
) -> Tensor:
    """`x @ weight.T + bias` for `x` `[M, K]`, by groups of rows if there are `offsets`.

    `weight` is e4m3 with `scales`, or else a master weight. That is quantized on every call, since
    no cache could see all the ways to change it (`weight.data`, fused optimizers, collectives).
    """
    dtype = output_dtype(x)
    if torch.is_grad_enabled():
        result: Tensor = _Fp8Linear.apply(x, weight, scales, bias, offsets, dtype)  # type: ignore[no-untyped-call]
        return result
    weight_q = octile.quantize(weight, WEIGHT_BLOCK) if scales is None else (weight, scales)
    return _product(octile.quantize(x), weight_q, bias, offsets, dtype, scales is not None)
