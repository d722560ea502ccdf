"""Experts whose width on a rank is no multiple of 128, so that a shard cuts the checkpoint's blocks.

vLLM loads such a shard with the scales repeated over smaller blocks. Octile needs blocks of 128
from the shard's start, where only the last may be short. The order of an expert's hidden units does
not matter, so a shard that starts inside a block has those units moved to its end. That is enough
unless a shard has a short block at each end.
"""

import math
from typing import Any

import torch
from torch import Tensor

from octile._operands import BLOCK

_LEAST_BLOCK = 32  # that vLLM repeats scales over


def loaded_block(config: Any) -> int:
    return math.gcd(BLOCK, config.intermediate_size_per_partition, config.hidden_dim)


def can_regroup(config: Any) -> bool:
    has_one_short_block = config.tp_size == 1 or config.intermediate_size_per_partition % 64 == 0
    return has_one_short_block and loaded_block(config) >= _LEAST_BLOCK


def can_pad(config: Any) -> bool:
    """Whether vLLM can give each rank whole blocks instead, for at most a third more memory."""
    width = config.intermediate_size_per_partition
    is_whole = config.intermediate_size % BLOCK == 0 and config.hidden_dim % BLOCK == 0
    is_plain = config.tp_size > 1 and config.ep_size == 1 and not config.has_bias
    return bool(is_whole and is_plain and 3 * (-width % BLOCK) <= width)


class Regrouping:
    """For tensors with an axis of `parts` runs of hidden units: gate and up, or one run."""

    def __init__(self, config: Any) -> None:
        self._block = loaded_block(config)
        self._lead = -config.tp_rank * config.intermediate_size_per_partition % BLOCK

    def units(self, tensor: Tensor, axis: int, parts: int, span: int = 1) -> Tensor:
        """`span` is how many units an entry covers."""
        if self._lead == 0:
            return tensor
        runs = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # FP8 has no roll
        rolled = runs.unflatten(axis, (parts, -1)).roll(-self._lead // span, axis + 1)
        return rolled.flatten(axis, axis + 1).view(tensor.dtype)

    def scales(self, scales: Tensor, axis: int, parts: int) -> Tensor:
        """`[E, rows, columns]`, from the loaded blocks to blocks of 128."""
        step = BLOCK // self._block
        runs = self.units(scales, axis, parts, self._block).movedim(axis, 1)
        kept = runs.unflatten(1, (parts, -1))[:, :, ::step, ::step]
        return kept.flatten(1, 2).movedim(1, axis).contiguous()
