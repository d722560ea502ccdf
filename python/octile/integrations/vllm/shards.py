"""Experts whose tensor-parallel shards cut through the checkpoint's blocks.

Octile needs blocks of 128 from a shard's start, of which only the last may be short. The order of
an expert's hidden units does not matter, so a shard that starts halfway through a block has that
half moved to its end. Other widths can leave a short block at each end, and are padded.
"""

from typing import Any

import torch
from torch import Tensor

from octile._operands import BLOCK

_HALF = BLOCK // 2


def _has_whole_blocks(config: Any) -> bool:
    return bool(config.intermediate_size % BLOCK == 0 and config.hidden_dim % BLOCK == 0)


def can_regroup(config: Any) -> bool:
    """vLLM loads such a shard with each scale repeated over blocks of 64x64."""
    return _has_whole_blocks(config) and config.intermediate_size_per_partition % BLOCK == _HALF


def can_pad(config: Any) -> bool:
    """Whether vLLM can give each rank whole blocks instead, for at most a third more memory."""
    width = config.intermediate_size_per_partition
    return _has_whole_blocks(config) and not config.has_bias and 3 * (-width % BLOCK) <= width


def regroup_units(tensor: Tensor, rank: int, axis: int, runs: int, half: int = _HALF) -> Tensor:
    """`axis` has `runs` runs of hidden units: gate and up, or one. `half` entries make 64 units."""
    if rank % 2 == 0:
        return tensor
    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # FP8 has no roll
    rolled: Tensor = plain.unflatten(axis, (runs, -1)).roll(-half, axis + 1)
    return rolled.flatten(axis, axis + 1).view(tensor.dtype)


def regroup_scales(scales: Tensor, rank: int, axis: int, runs: int) -> Tensor:
    """`[E, rows, columns]`, from blocks of 64x64 back to the checkpoint's."""
    halves = regroup_units(scales, rank, axis, runs, half=1).movedim(axis, 1)
    kept: Tensor = halves.unflatten(1, (runs, -1))[:, :, ::2, ::2]
    return kept.flatten(1, 2).movedim(1, axis).contiguous()


def restore_units(tensor: Tensor, rank: int, axis: int, runs: int, half: int = _HALF) -> Tensor:
    """Undoes `regroup_units`."""
    return regroup_units(tensor, rank, axis, runs, -half)


def refine_scales(scales: Tensor, config: Any, block: int, axis: int, runs: int) -> Tensor:
    """`[E, rows, columns]`, from Octile's blocks and order to vLLM's smaller blocks and order."""
    coarse, repeats = scales.movedim(axis, 1).unflatten(1, (runs, -1)), BLOCK // block
    fine = coarse.repeat_interleave(repeats, 2).repeat_interleave(repeats, 3)
    rows, columns = config.intermediate_size_per_partition // block, config.hidden_dim // block
    kept = fine[:, :, :rows, :columns].flatten(1, 2).movedim(1, axis)
    return restore_units(kept, config.tp_rank, axis, runs, half=1).contiguous()
