"""Decides which tokens go to which process, and in which rows of the message."""

from typing import NamedTuple

import torch
from torch import Tensor

from octile.nn._weights.format import PLAIN_DTYPES

Agreed = dict[str, int | torch.dtype]
"""What must be equal in all processes, by name."""


class Layout(NamedTuple):
    """How a layer's experts lie over the processes. The last process may have fewer."""

    group_name: str
    ranks: int
    rank: int
    experts: int
    experts_per_rank: int
    max_tokens: int | None


class Splits(NamedTuple):
    """The number of rows that go to each process, and that come from each."""

    group_name: str
    sent: list[int]
    received: list[int]

    def back(self) -> "Splits":
        return Splits(self.group_name, self.received, self.sent)


class Route(NamedTuple):
    rows_of_token: Tensor
    """int32 `[T, ranks]`: a token's row for each process, or -1 if it does not go there."""
    token_of_row: Tensor
    """int32, with -1 for padding."""
    splits: Splits


def all_to_all(rows: Tensor, splits: Splits) -> Tensor:
    """The functional collective, which `torch.compile` can trace."""
    ops = torch.ops._c10d_functional
    pending = ops.all_to_all_single(
        rows.contiguous(), splits.received, splits.sent, splits.group_name
    )
    arrived: Tensor = ops.wait_tensor(pending)
    return arrived


def route_of(ids: Tensor, layout: Layout, agreed: Agreed) -> Route:
    """A token gets one row for each process that has any of its experts, in the tokens' order.

    `ids` has -1 for dropped choices.
    """
    ranks = torch.arange(layout.ranks, device=ids.device)
    # Tokens lie along the last axis, where a GPU's running sum is parallel.
    goes = (ids // layout.experts_per_rank == ranks[:, None, None]).any(2)
    if layout.max_tokens is None:
        counts = goes.sum(1)
        starts, splits = counts.cumsum(0) - counts, _exchange_counts(counts, layout, agreed)
    else:
        sizes = [layout.max_tokens] * layout.ranks
        starts, splits = ranks * layout.max_tokens, Splits(layout.group_name, sizes, sizes)
    rows = torch.where(goes, starts[:, None] + goes.cumsum(1) - 1, -1)

    # Every -1 lands in an extra first element, so no kept element is written twice.
    tokens = torch.arange(len(ids), dtype=torch.int32, device=ids.device).repeat(layout.ranks)
    token_of_row = tokens.new_full((1 + sum(splits.sent),), -1)
    token_of_row = token_of_row.scatter(0, rows.flatten() + 1, tokens)[1:]
    return Route(rows.T.int().contiguous(), token_of_row, splits)


def _exchange_counts(counts: Tensor, layout: Layout, agreed: Agreed) -> Splits:
    """Also compares `agreed`, since a difference would garble a later exchange or hang it."""
    reason = "Experts: the host reads how many tokens arrive; pass max_tokens to shard_experts"
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break(msg=reason)
    elif counts.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{reason} to capture the layer in a graph")
    ones = [1] * layout.ranks
    codes = (
        each if isinstance(each, int) else PLAIN_DTYPES.index(each) for each in agreed.values()
    )
    mine = torch.stack([counts, *(torch.full_like(counts, code) for code in codes)], 1)
    theirs = all_to_all(mine, Splits(layout.group_name, ones, ones))
    sent, received, *settings = torch.cat([counts[None], theirs.T]).tolist()
    for name, values in zip(agreed, settings, strict=True):
        if min(values) != max(values):
            if isinstance(agreed[name], torch.dtype):
                values = [PLAIN_DTYPES[code] for code in values]
            raise ValueError(
                f"Experts: {name} is {values} in the mesh's processes; it must be the same in all"
            )
    return Splits(layout.group_name, sent, received)
