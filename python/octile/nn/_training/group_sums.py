"""Sums each group's rows in a fixed order, without atomics and without reading on the host."""

import torch
from torch import Tensor
from torch.nn import functional

_PIECE_ROWS = 128


def group_bounds(offsets: Tensor, rows: int) -> Tensor:
    """Zero and each group's end row, with bad offsets made harmless as the products make them."""
    return functional.pad(offsets, (1, 0)).clamp(0, rows).cummax(0).values


def group_sums(values: Tensor, offsets: Tensor) -> Tensor:
    """FP32 `[G, N]`, from `values` `[M, N]` and the groups' end rows."""
    rows, columns = values.shape
    if rows == 0 or columns == 0:
        return values.new_zeros((offsets.shape[0], columns), dtype=torch.float32)
    bounds = group_bounds(offsets, rows)
    # One thread sums a segment's column, so long groups are first cut into pieces.
    grid = torch.arange(0, rows, _PIECE_ROWS, dtype=bounds.dtype, device=bounds.device)
    cuts = torch.cat([grid, bounds]).sort().values
    pieces = torch.segment_reduce(values.float(), "sum", offsets=cuts, unsafe=True)
    first_pieces = torch.searchsorted(cuts, bounds)
    return torch.segment_reduce(pieces, "sum", offsets=first_pieces, unsafe=True)
