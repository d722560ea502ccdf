"""An expert layer in steps that autograd can follow. No value is read on the host."""

from collections.abc import Callable

import torch
from torch import Tensor

RunExperts = Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]
"""Takes rows sorted by expert, the experts' end rows, each row's expert, and the result's type."""


def differentiable_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: int,
    run_experts: RunExperts,
    dtype: torch.dtype,
) -> Tensor:
    """`octile.moe`, except that gate, up and the activation are rounded like experts' outputs."""
    (tokens, top_k), hidden = topk_ids.shape, x.shape[1]
    kept = (topk_ids >= 0) & (topk_ids < experts)
    # Dropped choices sort past the last group, where grouped products give zeros.
    sorted_ids, choice_of_row = torch.where(kept, topk_ids, experts).flatten().sort(stable=True)
    every_id = torch.arange(experts, dtype=sorted_ids.dtype, device=x.device)
    offsets = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)

    # One expert's output or gradient may overflow FP16 although the token's sum does not.
    x = x.float() if x.dtype == torch.float16 else x
    wide = torch.bfloat16 if dtype == torch.float16 else dtype
    # Both gathers are permutations, so no gradient depends on the order of atomic additions.
    rows = x.repeat_interleave(top_k, 0).index_select(0, choice_of_row)
    outputs = run_experts(rows, offsets, sorted_ids, wide)
    chosen = outputs.index_select(0, choice_of_row.argsort()).view(tokens, top_k, hidden)
    mix = torch.where(kept, topk_weights.float(), 0)
    return (chosen * mix[..., None]).sum(1).to(dtype)
