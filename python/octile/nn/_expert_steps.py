"""An expert layer in steps that autograd can follow, for what `_gated/experts.py` cannot take.

Copying tokens to their experts' rows and summing rows into tokens are each other's gradient. Both
sums are `moe_combine`'s, in the order of a token's choices, so none depends on atomic additions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import octile
from octile.nn._autograd import wants_gradients
from octile.nn._gated.common import inner_dtype
from octile.nn._training.first_order import first_order

RunExperts = Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]
"""Takes rows sorted by expert, the experts' end rows, each row's expert, and the result's type."""


def _rows_of_tokens(x: Tensor, choice_of_row: Tensor, top_k: int) -> Tensor:
    return x.index_select(0, choice_of_row // max(top_k, 1))


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, choice_of_row: Tensor, row_of_choice: Tensor) -> Tensor:
        ctx.save_for_backward(row_of_choice)
        return _rows_of_tokens(x, choice_of_row, row_of_choice.shape[1])

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        [row_of_choice] = ctx.saved_tensors
        ones = grad.new_ones(row_of_choice.shape)
        return octile.moe_combine(grad, row_of_choice, ones), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        outputs: Tensor,
        weights: Tensor,
        choice_of_row: Tensor,
        row_of_choice: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        kept_outputs = outputs if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(kept_outputs, weights, choice_of_row, row_of_choice)
        ctx.outputs_dtype = outputs.dtype
        return octile.moe_combine(outputs, row_of_choice, weights, out_dtype=dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        outputs, weights, choice_of_row, row_of_choice = ctx.saved_tensors
        kept = row_of_choice >= 0
        # FP16 could overflow in the products below, and BF16 would round the gradient twice.
        grad = grad if grad.dtype == ctx.outputs_dtype else grad.float()
        grad_rows = _rows_of_tokens(grad, choice_of_row, weights.shape[1])
        weights_grad = None
        if outputs is not None:
            dots = (outputs * grad_rows).sum(1, dtype=torch.float32)
            weights_grad = torch.where(kept, dots[row_of_choice], 0).to(weights.dtype)
        weight_of_row = torch.where(kept, weights.float(), 0).flatten()[choice_of_row]
        outputs_grad = grad_rows.mul_(weight_of_row[:, None]).to(ctx.outputs_dtype)
        return outputs_grad, weights_grad, None, None, None


def differentiable_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: int,
    run_experts: RunExperts,
    dtype: torch.dtype,
) -> Tensor:
    """`octile.moe`, except that gate, up and the activation are rounded like experts' outputs."""
    kept = (topk_ids >= 0) & (topk_ids < experts)
    # Dropped choices sort past the last group, where grouped products give zeros.
    sorted_ids, choice_of_row = torch.where(kept, topk_ids, experts).flatten().sort(stable=True)
    every_id = torch.arange(experts, dtype=sorted_ids.dtype, device=x.device)
    offsets = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)
    row_of_choice = torch.where(kept, choice_of_row.argsort().view(kept.shape), -1)
    row_of_choice = row_of_choice.int().contiguous()

    x = x.float() if x.dtype == torch.float16 else x  # so that the rows' gradients are wide too
    wide = inner_dtype(dtype)
    if not wants_gradients():
        rows = _rows_of_tokens(x, choice_of_row, topk_ids.shape[1])
        outputs = run_experts(rows, offsets, sorted_ids, wide)
        return octile.moe_combine(outputs, row_of_choice, topk_weights, out_dtype=dtype)
    rows = _Spread.apply(x, choice_of_row, row_of_choice)  # type: ignore[no-untyped-call]
    outputs = run_experts(rows, offsets, sorted_ids, wide)
    del rows  # lowers the peak: the first product has kept them in FP8
    y: Tensor = _Combine.apply(outputs, topk_weights, choice_of_row, row_of_choice, dtype)  # type: ignore[no-untyped-call]
    return y
