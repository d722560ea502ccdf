"""A gated MLP with gradients. Gate and up come from one projection, or from one each.

The peak of memory is at `gate_backward`, which needs its inputs and its results at once. So a large
step goes through it in slabs of rows, and frees each slab's inputs before it starts the next.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octile
from octile import Gate, GateGradients, Quantized, QuantizedGradient
from octile._operands import BLOCK, ROW_BLOCK, ceil_div
from octile._ops.gradients import new_gradient
from octile._ops.quantize import new_quantized, new_transposed
from octile.nn._autograd import as_matrix, quantize_gradient, quantize_input, wants_gradients
from octile.nn._gated.common import inner_dtype, is_eager, take_saved
from octile.nn._training.first_order import first_order
from octile.nn._training.operands import Pair
from octile.nn._training.projection import Projection

_MOST_SLABS = 4
# A smaller slab's products would not fill the GPU.
_LEAST_SLAB_ROWS = 2048
_LEAST_SLAB_ELEMENTS = 1 << 24

_FIELDS = len(Projection._fields)


def _slabs(tokens: int, down: Projection) -> list[slice] | None:
    """None for a step that is taken whole.

    With frozen weights there are fewer results, and each slab would transpose them again.
    """
    if not is_eager() or down.is_constant():
        return None
    elements = tokens * down.weight.shape[1]
    count = min(tokens // _LEAST_SLAB_ROWS, elements // _LEAST_SLAB_ELEMENTS, _MOST_SLABS)
    if count < 2:
        return None
    size = ceil_div(tokens, count * BLOCK) * BLOCK
    return [slice(first, first + size) for first in range(0, tokens, size)]


def _rows(pair: Pair, rows: slice) -> Quantized:
    return Quantized(pair[0][rows], pair[1][rows])


def _columns(pair: Quantized | None, columns: slice | None) -> Quantized | None:
    """`columns` are whole blocks."""
    if pair is None or columns is None:
        return pair
    blocks = slice(columns.start // BLOCK, columns.stop // BLOCK)
    return Quantized(pair.data[:, columns], pair.scales[:, blocks])


def _parts(pair: Pair, count: int, axis: int) -> list[Pair]:
    """Each projection's share of the activation's input."""
    if count == 1:
        return [pair]
    return list(zip(pair[0].chunk(count, axis), pair[1].chunk(count, axis), strict=True))


def _sums(
    x: Pair, inputs: Sequence[Projection], weights: Sequence[Pair], dtype: torch.dtype
) -> Tensor:
    def product(index: int, out: Tensor | None) -> Tensor:
        bias, is_constant = inputs[index].bias, inputs[index].is_constant()
        return octile.gemm(x, weights[index], bias, out, dtype, constant_weights=is_constant)

    if len(inputs) == 1:
        return product(0, None)
    sums = x[1].new_empty((x[0].shape[0], 2 * weights[0][0].shape[0]), dtype=dtype)
    for index, half in enumerate(sums.chunk(2, 1)):
        product(index, half)
    return sums


def _forward(
    x: Pair,
    projections: Sequence[Projection],
    gate: Gate,
    dtype: torch.dtype,
    slabs: Sequence[slice] | None,
    transposes: tuple[bool, bool] = (False, False),
) -> tuple[Tensor, list[Tensor | None]]:
    """The output, and then the weights' wanted transposes and each slab's activation's input."""
    *inputs, down = projections
    operands = [each.operands(transposes[0]) for each in inputs]
    weights, inner, rule = [each[0] for each in operands], inner_dtype(dtype), down.power_of_two
    if slabs is None:
        sums = [_sums(x, inputs, weights, inner)]
        hidden = octile.gate_quantize(sums[0], gate, power_of_two=rule)
    else:
        sums = [_sums(_rows(x, rows), inputs, weights, inner) for rows in slabs]
        hidden = new_quantized(x[1], (x[0].shape[0], down.weight.shape[1]), ROW_BLOCK)
        for rows, slab in zip(slabs, sums, strict=True):
            octile.gate_quantize(slab, gate, power_of_two=rule, out=_rows(hidden, rows))
    operands.append(down.operands(transposes[1]))
    y = octile.gemm(
        hidden, operands[-1][0], down.bias, out_dtype=dtype, constant_weights=down.is_constant()
    )
    return y, [*(part for each in operands for part in each[1]), *sums]


def _through_gate(
    grad: Tensor,
    down_t: Pair,
    sums: Tensor,
    gate: Gate,
    power_of_two: bool,
    wants_direct: bool,
    wants_column_sums: bool,
    sums_grad_t: Quantized | None,
    hidden_t: Quantized | None,
) -> tuple[Quantized | None, Tensor | None]:
    """For one slab: fills the last two, and returns the other parts of the gradient of `sums`."""
    hidden_grad = octile.gemm(grad, down_t, out_dtype=sums.dtype, power_of_two=power_of_two)
    direct, _, column_sums = new_gradient(sums, None, wants_direct, False, wants_column_sums)
    out = GateGradients(QuantizedGradient(direct, sums_grad_t, column_sums), hidden_t, None)
    octile.gate_backward(hidden_grad, sums, gate, power_of_two=power_of_two, out=out)
    return direct, column_sums


def _input_gradient(
    sums_grad: Pair, weights_t: Sequence[Pair], out: Tensor | None, dtype: torch.dtype
) -> Tensor:
    first, *others = zip(_parts(sums_grad, len(weights_t), 1), weights_t, strict=True)
    total = octile.gemm(*first, out=out, out_dtype=dtype)
    for other in others:
        octile.gemm(*other, out=total, accumulate=True)
    return total


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Gate, dtype: torch.dtype, *fields: Any) -> Tensor:
        projections = [
            Projection(*fields[first : first + _FIELDS]) for first in range(0, len(fields), _FIELDS)
        ]
        down, wants_x = projections[-1], ctx.needs_input_grad[0]
        wants_inputs = any(ctx.needs_input_grad[3:-_FIELDS:_FIELDS])
        x_q, x_t = quantize_input(x, None, wants_inputs, down.power_of_two)
        slabs = _slabs(x.shape[0], down)
        y, kept = _forward(x_q, projections, gate, dtype, slabs, (wants_x, True))
        ctx.save_for_backward(*x_t, *kept)
        ctx.settings = [each.for_backward() for each in projections], gate, x.dtype, slabs
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, down), gate, x_dtype, slabs = ctx.settings
        wants_x = ctx.needs_input_grad[0]
        *wants_inputs, wants_down = ctx.needs_input_grad[3::_FIELDS]
        *wants_biases, wants_down_bias = ctx.needs_input_grad[4::_FIELDS]
        saved, rule = take_saved(ctx), down.power_of_two
        x_t, *weights_t, down_t = [(saved.pop(0), saved.pop(0)) for _ in range(len(inputs) + 2)]
        weights_t = [each.transposed(*weights_t[i]) for i, each in enumerate(inputs) if wants_x]
        down_t = down.transposed(*down_t)

        def new_transpose(is_wanted: bool, columns: int) -> Quantized | None:
            shape = grad.shape[0], columns
            return new_transposed(grad, shape, ROW_BLOCK, None) if is_wanted else None

        sums_grad_t = new_transpose(any(wants_inputs), saved[0].shape[1])
        hidden_t = new_transpose(wants_down, down_t[0].shape[0])
        x_grad = biases_grad = None
        for rows in slabs or [None]:
            sums_grad, column_sums = _through_gate(
                grad if rows is None else grad[rows], down_t, saved.pop(0), gate, rule,
                wants_x, any(wants_biases), _columns(sums_grad_t, rows), _columns(hidden_t, rows),
            )  # fmt: skip
            if column_sums is not None:
                biases_grad = column_sums if biases_grad is None else biases_grad + column_sums
            if sums_grad is not None and rows is None:
                x_grad = _input_gradient(sums_grad, weights_t, None, x_dtype)
            elif sums_grad is not None:
                if x_grad is None:  # only now, when the first slab has made room
                    shape = grad.shape[0], weights_t[0][0].shape[0]
                    x_grad = grad.new_empty(shape, dtype=x_dtype)
                _input_gradient(sums_grad, weights_t, x_grad[rows], x_dtype)
            del sums_grad

        gradients: list[Tensor | None] = [x_grad, None, None]
        for i, each in enumerate(inputs):
            weight_grad = bias_grad = None
            if sums_grad_t is not None and wants_inputs[i]:
                part = _parts(sums_grad_t, len(inputs), 0)[i]
                weight_grad = each.weight_gradient(part, x_t, None)
            if biases_grad is not None and wants_biases[i]:
                bias_grad = biases_grad.chunk(len(inputs))[i].to(each.bias_dtype, copy=True)
            gradients += [weight_grad, bias_grad, None, None, None]
        bias_dtype = down.bias_dtype if wants_down_bias else None
        _, grad_t, bias_grad = quantize_gradient(grad, None, False, wants_down, bias_dtype, rule)
        weight_grad = None
        if grad_t is not None and hidden_t is not None:
            weight_grad = down.weight_gradient(grad_t, hidden_t, None)
        return *gradients, weight_grad, bias_grad, None, None, None


def fused_mlp(
    x: Tensor, projections: Sequence[Projection], gate: Gate, dtype: torch.dtype
) -> Tensor:
    """`x` is `[..., K]`, and the last projection is down."""
    matrix, down = as_matrix(x), projections[-1]
    if wants_gradients():
        fields = [field for each in projections for field in each]
        y: Tensor = _GatedMlp.apply(matrix, gate, dtype, *fields)  # type: ignore[no-untyped-call]
    else:
        rows = octile.quantize(matrix, power_of_two=down.power_of_two)
        y = _forward(rows, projections, gate, dtype, _slabs(matrix.shape[0], down))[0]
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])
