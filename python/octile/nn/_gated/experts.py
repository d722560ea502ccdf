"""A layer of experts with gradients. No value is read on the host.

Tokens are never copied to their experts' rows: products and quantizers gather them. Of all the
rows' tensors, only the activation's input is saved. A choice's weight is applied in the middle of
the backward pass, where the rows are narrow, and its gradient comes from there too, since
`grad . (activation @ down.T) = (grad @ down) . activation`.
"""

from typing import Any

import torch
from torch import Tensor

import octile
from octile import Gate, GateGradients, SortedChoices
from octile._operands import ROW_BLOCK
from octile._ops.gradients import new_dots, new_gradient
from octile._ops.quantize import new_transposed
from octile.nn._autograd import wants_gradients
from octile.nn._gated.common import inner_dtype, is_eager, take_saved
from octile.nn._training.first_order import first_order
from octile.nn._training.operands import Pair
from octile.nn._training.projection import Projection


def _product(
    a: Pair, weight: Pair, choices: SortedChoices, dtype: torch.dtype, **options: Any
) -> Tensor:
    """The rows of dropped choices are never read, so `out` spares zeroing them."""
    shape = choices.tokens.shape[0], weight[0].shape[1]
    out = a[1].new_empty(shape, dtype=dtype) if is_eager() else None
    return octile.grouped_gemm(
        a, weight, out=out, out_dtype=dtype, offsets=choices.offsets, **options
    )


def _gathered_transpose(x: Tensor, choices: SortedChoices, power_of_two: bool) -> Pair:
    offsets, _, tokens = choices
    shape = tokens.shape[0], x.shape[1]
    out = new_transposed(x, shape, ROW_BLOCK, offsets) if is_eager() else None
    return octile.quantize_transposed(
        x, power_of_two=power_of_two, offsets=offsets, gather=tokens, out=out
    )


def _forward(
    x: Tensor,
    topk_weights: Tensor,
    choices: SortedChoices,
    up: Projection,
    down: Projection,
    gate: Gate,
    dtype: torch.dtype,
    transposes: tuple[bool, bool] = (False, False),
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The output, and then the activation's input and the weights' wanted transposes."""
    inner, rule = inner_dtype(dtype), down.power_of_two
    weight, up_t = up.operands(transposes[0])
    sums = _product(
        octile.quantize(x, power_of_two=rule), weight, choices, inner,
        bias=up.bias, gather=choices.tokens, constant_weights=up.is_constant(),
    )  # fmt: skip
    weight, down_t = down.operands(transposes[1])
    outputs = _product(
        octile.gate_quantize(sums, gate, power_of_two=rule), weight, choices, inner,
        bias=down.bias, constant_weights=down.is_constant(),
    )  # fmt: skip
    y = octile.moe_combine(outputs, choices.rows, topk_weights, out_dtype=dtype)
    return y, (sums, *up_t, *down_t)


def _row_weights(topk_weights: Tensor, rows: Tensor) -> Tensor:
    # Dropped choices have row -1, and so land in the spare element.
    weights = topk_weights.new_empty(rows.numel() + 1, dtype=torch.float32)
    weights[rows] = topk_weights.float()
    return weights[:-1]


def _experts_of(choices: SortedChoices) -> Tensor:
    """For each choice, or 0 if it was dropped."""
    return torch.searchsorted(choices.offsets, choices.rows, right=True)


def _choices_gradient(
    dots: Tensor, grad: Tensor, down_bias: Tensor | None, choices: SortedChoices
) -> Tensor:
    totals = dots.sum(1)[choices.rows]
    if down_bias is not None:
        totals = totals + (grad.float() @ down_bias.float().T).gather(1, _experts_of(choices))
    return torch.where(choices.rows >= 0, totals, 0)


def _down_bias_gradient(grad: Tensor, topk_weights: Tensor, choices: SortedChoices) -> Tensor:
    every_id = torch.arange(choices.offsets.shape[0], device=grad.device)
    is_chosen = (_experts_of(choices)[..., None] == every_id) & (choices.rows >= 0)[..., None]
    return torch.where(is_chosen, topk_weights.float()[..., None], 0).sum(1).T @ grad.float()


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, topk_weights, choices, gate, dtype = arguments[10:]
        up, down = Projection(*arguments[:5]), Projection(*arguments[5:10])
        wants_up, wants_x = ctx.needs_input_grad[0], ctx.needs_input_grad[10]
        y, kept = _forward(x, topk_weights, choices, up, down, gate, dtype, (wants_x, True))
        ctx.save_for_backward(*kept, x if wants_up else None, topk_weights, down.bias, *choices)
        ctx.settings = up.for_backward(), down.for_backward(), gate, x.dtype
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums, up_t, up_scales, down_t, down_scales, x, weights, down_bias, *rest = take_saved(ctx)
        up, down, gate, x_dtype = ctx.settings
        wants_up, wants_up_bias = ctx.needs_input_grad[:2]
        wants_down, wants_down_bias = ctx.needs_input_grad[5:7]
        wants_x, wants_weights = ctx.needs_input_grad[10:12]
        choices, rule, inner = SortedChoices(*rest), down.power_of_two, sums.dtype
        offsets, rows, tokens = choices
        x_grad = weights_grad = up_grad = down_grad = down_bias_grad = None

        hidden_grad = _product(
            octile.quantize(grad, power_of_two=rule), down.transposed(down_t, down_scales),
            choices, inner, gather=tokens,
        )  # fmt: skip
        del down_t
        (sums_grad, sums_grad_t, up_bias_grad), hidden_t, dots = octile.gate_backward(
            hidden_grad, sums, gate,
            offsets=offsets, row_weights=_row_weights(weights, rows), power_of_two=rule,
            out=GateGradients(
                new_gradient(sums, offsets, wants_x, wants_up, wants_up_bias, up.bias_dtype),
                new_transposed(sums, hidden_grad.shape, ROW_BLOCK, offsets) if wants_down else None,
                new_dots(hidden_grad) if wants_weights else None,
            ),
        )  # fmt: skip
        del hidden_grad, sums

        # The weights' gradients come last, since they stay.
        if sums_grad is not None:
            rows_grad = _product(sums_grad, up.transposed(up_t, up_scales), choices, inner)
            del sums_grad, up_t
            x_grad = octile.moe_combine(
                rows_grad, rows, torch.ones_like(weights), out_dtype=x_dtype
            )
            del rows_grad
        if dots is not None:
            weights_grad = _choices_gradient(dots, grad, down_bias, choices).to(weights.dtype)
        if wants_down_bias:
            down_bias_grad = _down_bias_gradient(grad, weights, choices).to(down.bias_dtype)
        if sums_grad_t is not None:
            up_grad = up.weight_gradient(
                sums_grad_t, _gathered_transpose(x, choices, rule), offsets
            )
            del sums_grad_t
        if hidden_t is not None:
            grad_t = _gathered_transpose(grad, choices, rule)
            down_grad = down.weight_gradient(grad_t, hidden_t, offsets)
        return (
            up_grad, up_bias_grad, None, None, None,
            down_grad, down_bias_grad, None, None, None,
            x_grad, weights_grad, None, None, None,
        )  # fmt: skip


def fused_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    down: Projection,
    gate: Gate,
    dtype: torch.dtype,
) -> Tensor:
    """`octile.moe`, except that gate and up are rounded like the experts' outputs."""
    choices = octile.moe_sort(topk_ids, down.weight.shape[0])
    if not wants_gradients():
        return _forward(x, topk_weights, choices, up, down, gate, dtype)[0]
    y: Tensor = _Experts.apply(*up, *down, x, topk_weights, choices, gate, dtype)  # type: ignore[no-untyped-call]
    return y
