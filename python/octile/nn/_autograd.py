"""The three FP8 products of a layer: output, input gradient and weight gradient.

Each product sums over a different axis, and scales run along the summed axis. So a tensor that
takes part in two products is quantized in both orientations, from one read.
"""

import math
from typing import Any

import torch
from torch import Tensor

import octile
from octile import QuantizedGradient
from octile._ops.gradients import new_gradient
from octile.nn._shared_input import SharedInput
from octile.nn._training.bf16_gradient import bf16_weight_gradient
from octile.nn._training.extras import Extras
from octile.nn._training.first_order import first_order
from octile.nn._training.operands import Pair
from octile.nn._training.projection import OptionalPair, Projection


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


def quantize_input(
    x: Tensor, offsets: Tensor | None, with_transpose: bool, power_of_two: bool
) -> tuple[Pair, OptionalPair]:
    if with_transpose:
        return octile.quantize_with_transpose(x, power_of_two=power_of_two, offsets=offsets)
    return octile.quantize(x, power_of_two=power_of_two), (None, None)


def quantize_gradient(
    grad: Tensor,
    offsets: Tensor | None,
    direct: bool,
    transposed: bool,
    bias_dtype: torch.dtype | None,
    power_of_two: bool,
) -> QuantizedGradient:
    """The wanted parts. With a `bias_dtype`, those include the column sums."""
    out = new_gradient(grad, offsets, direct, transposed, bias_dtype is not None, bias_dtype)
    if direct or transposed or bias_dtype is not None:
        octile.quantize_gradient(grad, offsets=offsets, power_of_two=power_of_two, out=out)
    return out


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scales: Tensor | None,
        power_of_two: bool,
        extras: Extras | None,
        offsets: Tensor | None,
        dtype: torch.dtype,
        shared: SharedInput | None,
    ) -> Tensor:
        projection = Projection(weight, bias, scales, power_of_two, extras)
        wants_x_grad, wants_weight_grad = ctx.needs_input_grad[:2]
        in_bf16 = wants_weight_grad and projection.wants_bf16_gradient()
        transposes_x = wants_weight_grad and not in_bf16
        weight_q, weight_t = projection.operands(wants_x_grad)
        if shared is None:
            x_q, x_t = quantize_input(x, offsets, transposes_x, power_of_two)
        else:
            x_q, x_t = shared.matrices(x, transposes_x, power_of_two)
        ctx.save_for_backward(x.bfloat16() if in_bf16 else x_t[0], x_t[1], *weight_t, offsets)
        ctx.settings = projection.for_backward(), x.dtype, in_bf16
        return _product(x_q, weight_q, bias, offsets, dtype, projection.is_constant())

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_t, x_t_scales, weight_t, weight_t_scales, offsets = ctx.saved_tensors
        projection, x_dtype, in_bf16 = ctx.settings
        wants_x_grad, wants_weight_grad, wants_bias_grad = ctx.needs_input_grad[:3]
        x_grad = weight_grad = None

        grad_q, grad_t, bias_grad = quantize_gradient(
            grad, offsets, wants_x_grad, wants_weight_grad and not in_bf16,
            projection.bias_dtype if wants_bias_grad else None, projection.power_of_two,
        )  # fmt: skip
        if grad_q is not None:
            operand = projection.transposed(weight_t, weight_t_scales)
            x_grad = _product(grad_q, operand, None, offsets, x_dtype)
        del grad_q  # lowers the peak: the weight gradient is yet to be allocated
        if grad_t is not None:
            weight_grad = projection.weight_gradient(grad_t, (x_t, x_t_scales), offsets)
        elif in_bf16:  # `x_t` is then the input itself
            weight_grad = projection.delivered(bf16_weight_gradient(grad, x_t, offsets))
        return x_grad, weight_grad, bias_grad, None, None, None, None, None, None


def wants_gradients() -> bool:
    """`torch.jit.trace` cannot see into an autograd function, so it is given the products alone."""
    return torch.is_grad_enabled() and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def fp8_linear(
    x: Tensor,
    projection: Projection,
    offsets: Tensor | None,
    dtype: torch.dtype,
    shared: SharedInput | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for `x` `[..., K]`, by groups of rows if there are `offsets`.

    `shared` holds `x`, if other layers read it too.
    """
    if x.ndim > 1 and not wants_gradients():
        operand, _ = projection.operands(with_transpose=False)
        bias, rule = projection.bias, projection.power_of_two
        if offsets is None:
            return octile.gemm(x, operand, bias, out_dtype=dtype, power_of_two=rule)
        rows = octile.quantize(x, power_of_two=rule)
        return _product(rows, operand, bias, offsets, dtype, projection.is_constant())
    y: Tensor = _Fp8Linear.apply(as_matrix(x), *projection, offsets, dtype, shared)  # type: ignore[no-untyped-call]
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])
