"""An expert layer in steps that autograd can follow. No value is read on the host."""

import torch
from torch import Tensor
from torch.nn import functional

from octile._operands import BLOCK
from octile.nn._autograd import fp8_linear

Weight = tuple[Tensor, Tensor | None]
"""e4m3 data and their 128x128 scales, or a master weight and None."""


def _gate_and_up(rows: Tensor, gate_up: Weight, offsets: Tensor) -> tuple[Tensor, ...]:
    weight, scales = gate_up
    if weight.shape[1] % (2 * BLOCK) == 0:
        return fp8_linear(rows, weight, scales, None, offsets).chunk(2, 1)
    # In one product, a block would straddle the two halves.
    halves = zip(
        weight.chunk(2, 1), (None, None) if scales is None else scales.chunk(2, 1), strict=True
    )
    return tuple(fp8_linear(rows, *half, None, offsets) for half in halves)


def differentiable_moe(
    x: Tensor, gate_up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """`octile.moe` with SwiGLU, except that gate, up and their product are rounded like outputs."""
    experts, hidden, _ = down[0].shape
    tokens, top_k = topk_ids.shape
    kept = (topk_ids >= 0) & (topk_ids < experts)
    # Dropped choices sort past the last group, where grouped products give zeros.
    sorted_ids, choice_of_row = torch.where(kept, topk_ids, experts).flatten().sort(stable=True)
    every_id = torch.arange(experts, dtype=sorted_ids.dtype, device=x.device)
    offsets = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)

    # Both gathers are permutations, so no gradient depends on the order of atomic additions.
    rows = x.repeat_interleave(top_k, 0).index_select(0, choice_of_row)
    gate, up = _gate_and_up(rows, gate_up, offsets)
    outputs = fp8_linear(functional.silu(gate) * up, *down, None, offsets)
    chosen = outputs.index_select(0, choice_of_row.argsort()).view(tokens, top_k, hidden)
    mix = torch.where(kept, topk_weights.float(), 0)
    return (chosen * mix[..., None]).sum(1).to(outputs.dtype)
