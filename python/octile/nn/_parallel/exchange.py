"""Sends tokens to their experts' processes in FP8, and sums what comes back.

Each direction is the other's gradient. Sums are `moe_combine`'s, in the order of the processes, so
none depends on timing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import octile
from octile.nn._parallel.route import Route, all_to_all
from octile.nn._training.first_order import first_order

_PITCH_BYTES = 16


def _packed(parts: list[Tensor]) -> Tensor:
    """Matrices side by side as bytes, so that one collective carries them all."""
    columns = [
        part.flatten().view(torch.uint8).view(len(part), part.shape[1] * part.itemsize)
        for part in parts
    ]
    padding = -sum(each.shape[1] for each in columns) % _PITCH_BYTES
    return torch.cat([*columns, columns[0].new_zeros(len(columns[0]), padding)], 1)


def _unpacked(rows: Tensor, likes: list[Tensor]) -> list[Tensor]:
    """The first part stays where it is. The small ones after it may be misaligned."""
    parts, start = [], 0
    for like in likes:
        end = start + like.shape[1] * like.itemsize
        if start == 0:
            parts.append(rows.view(like.dtype)[:, : like.shape[1]])
        else:
            copy = rows[:, start:end].flatten().clone(memory_format=torch.contiguous_format)
            parts.append(copy.view(like.dtype).view(len(rows), like.shape[1]))
        start = end
    return parts


def _summed(rows: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    ones = torch.ones_like(indices, dtype=torch.float32)
    return octile.moe_combine(rows, indices, ones, out_dtype=dtype)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ids: Tensor, weights: Tensor, route: Route, power_of_two: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Ids count from 1 on the way, so that a row of zeros is a token with no choices.
        parts = [*octile.quantize(x, power_of_two=power_of_two), ids + 1, weights.float()]
        padded = functional.pad(_packed(parts), (0, 0, 1, 0))
        arrived = all_to_all(padded.index_select(0, route.token_of_row + 1), route.splits)
        data, scales, their_ids, their_weights = _unpacked(arrived, parts)
        # In the input's own type, each block's amax comes back. So the layer, which quantizes
        # these values again, multiplies what it would have made of the input itself.
        tokens = octile.dequantize((data, scales), out_dtype=x.dtype)

        ctx.save_for_backward(route.rows_of_token)
        ctx.splits, ctx.dtypes = route.splits, (x.dtype, weights.dtype)
        results = tokens, their_ids - 1, their_weights
        constants = [results[index] for index in range(3) if not ctx.needs_input_grad[index]]
        ctx.mark_non_differentiable(*constants)
        return results

    @staticmethod
    @first_order
    def backward(ctx: Any, x_grad: Tensor, _: Any, weights_grad: Tensor) -> tuple[Any, ...]:
        [rows_of_token] = ctx.saved_tensors
        wants_x, _, wants_weights = ctx.needs_input_grad[:3]
        parts = [x_grad] * wants_x + [weights_grad] * wants_weights
        arrived = _unpacked(all_to_all(_packed(parts), ctx.splits.back()), parts)
        x_sum = _summed(arrived[0], rows_of_token, ctx.dtypes[0]) if wants_x else None
        weights_sum = _summed(arrived[-1], rows_of_token, ctx.dtypes[1]) if wants_weights else None
        return x_sum, None, weights_sum, None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, route: Route) -> Tensor:
        ctx.save_for_backward(route.token_of_row)
        ctx.splits = route.splits
        return _summed(all_to_all(sums, route.splits.back()), route.rows_of_token, sums.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Not in FP8: the receiver needs it whole for the router's gradient, and quantizes it
        # along both axes.
        [token_of_row] = ctx.saved_tensors
        return all_to_all(_summed(grad, token_of_row[:, None], grad.dtype), ctx.splits), None


def dispatch(
    x: Tensor, ids: Tensor, weights: Tensor, route: Route, power_of_two: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens that this process's experts must see, with their int32 ids and FP32 weights."""
    arrived: tuple[Tensor, Tensor, Tensor] = _Dispatch.apply(x, ids, weights, route, power_of_two)  # type: ignore[no-untyped-call]
    return arrived


def collect(sums: Tensor, route: Route) -> Tensor:
    """Takes a row for each token that arrived, and returns one for each of this process's own."""
    y: Tensor = _Collect.apply(sums, route)  # type: ignore[no-untyped-call]
    return y
