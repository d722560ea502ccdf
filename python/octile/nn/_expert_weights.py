"""The forms of a block of experts' weights: master or FP8, stacked or one matrix at a time.

In memory they are stacked, as `gate_up_proj` `[E, 2 * I, H]` and `down_proj` `[E, H, I]`. Gate and
up always have 128x128 blocks of their own, because checkpoints store them as separate matrices.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import octile
from octile._operands import BLOCK
from octile._ops.quantize import scales_shape
from octile.nn._autograd import WEIGHT_BLOCK
from octile.nn._weights import (
    as_bits,
    check_block_scales,
    check_stored,
    quantize_weight,
    stored_scales,
)

GATE_UP = "gate_up_proj"
DOWN = "down_proj"
SCALES_SUFFIX = "_scale_inv"
STACKS = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}
"""Each stack, and the matrices that an expert has in it."""


class Stack(NamedTuple):
    """One of `STACKS` at a certain size. `rows` and `columns` are those of one matrix."""

    name: str
    experts: int
    rows: int
    columns: int

    @property
    def scales_name(self) -> str:
        return self.name + SCALES_SUFFIX

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.experts, len(STACKS[self.name]) * self.rows, self.columns

    @property
    def _repeats_scales(self) -> bool:
        # At these widths, two halves have as many blocks as their whole, so `moe` would read the
        # scales as the whole's. A copy for each row cannot be misread.
        return self.name == GATE_UP and self.rows % BLOCK > BLOCK // 2

    def matrix_keys(self, prefix: str) -> Iterator[str]:
        """A checkpoint's name for each matrix, in the order of `matrices`."""
        for expert in range(self.experts):
            for projection in STACKS[self.name]:
                yield f"{prefix}{expert}.{projection}.weight"

    def matrices(self, stacked: Tensor) -> Tensor:
        """Data or scales, with one matrix's at each index of the first dimension."""
        return stacked.reshape(self.experts * len(STACKS[self.name]), -1, stacked.shape[2])

    def block_scales(self, scales: Tensor) -> Tensor:
        """The stack's scales, as the 128x128 scales of `matrices`."""
        return self.matrices(scales)[:, :: BLOCK if self._repeats_scales else 1]

    def join_scales(self, block_scales: Tensor) -> Tensor:
        """The inverse of `block_scales`."""
        bits = as_bits(block_scales)
        if self._repeats_scales:
            bits = bits.repeat_interleave(BLOCK, 1)[:, : self.rows]
        return bits.reshape(self.experts, -1, bits.shape[2]).view(block_scales.dtype)

    def quantize(self, master: Tensor) -> tuple[Tensor, Tensor]:
        data, scales = quantize_weight(self.matrices(master.detach()))
        return data.view(self.shape), self.join_scales(scales)

    def dequantize(self, data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        operand = self.matrices(data), self.block_scales(scales)
        return octile.dequantize(operand, out_dtype=dtype).view(self.shape)

    def split(self, prefix: str, data: Tensor, scales: Tensor) -> dict[str, Tensor]:
        """A checkpoint's entries for the stack. The data are views."""
        entries = {}
        parts = self.matrix_keys(prefix), self.matrices(data), self.block_scales(scales)
        for key, matrix, matrix_scales in zip(*parts, strict=True):
            entries[key] = matrix
            entries[key + SCALES_SUFFIX] = as_bits(matrix_scales).contiguous().view(scales.dtype)
        return entries

    def gather(self, call: str, tensors: dict[str, Tensor], prefix: str) -> None:
        """Replaces the separate matrices in `tensors`, if there are any, with the stack."""
        keys = list(self.matrix_keys(prefix))
        if not any(key in tensors for key in keys):
            return
        self._check_matrices(call, tensors, keys)
        tensors[prefix + self.name] = _stacked([tensors.pop(key) for key in keys]).view(self.shape)
        if keys[0] + SCALES_SUFFIX in tensors:
            scales = _stacked([tensors.pop(key + SCALES_SUFFIX) for key in keys])
            tensors[prefix + self.scales_name] = self.join_scales(stored_scales(scales))

    def check(self, call: str, key: str, weight: Tensor, scales: Tensor | None) -> None:
        """Checks a whole stack that is about to be loaded."""
        _check_shape(call, key, weight, self.shape)
        check_stored(call, key, weight, scales)
        row_blocks, column_blocks = scales_shape((self.rows, self.columns), WEIGHT_BLOCK)
        scale_rows = len(STACKS[self.name]) * (self.rows if self._repeats_scales else row_blocks)
        expected = [self.experts, scale_rows, column_blocks]
        if scales is None:
            return
        advice = "store each expert's gate_proj, up_proj and down_proj apart, with 128x128 scales"
        if list(scales.shape) != expected:
            raise ValueError(
                f"{call}: {key} has scales of shape {list(scales.shape)}, not {expected}; {advice}"
            )
        if self._repeats_scales and not scales.is_meta:
            bits = as_bits(stored_scales(scales))
            if not torch.equal(self.join_scales(self.block_scales(bits)), bits):
                raise ValueError(f"{call}: {key} has scales that differ within a block; {advice}")

    def _check_matrices(self, call: str, tensors: dict[str, Tensor], keys: list[str]) -> None:
        def dtypes(key: str) -> list[torch.dtype]:
            return [tensors[name].dtype for name in (key, key + SCALES_SUFFIX) if name in tensors]

        for key in keys:
            if key not in tensors:
                raise ValueError(f"{call}: {key} is missing; load all of a block's experts at once")
            weight, scales = tensors[key], tensors.get(key + SCALES_SUFFIX)
            _check_shape(call, key, weight, (self.rows, self.columns))
            check_stored(call, key, weight, scales)
            check_block_scales(call, key, weight, scales)
            if dtypes(key) != dtypes(keys[0]):
                raise ValueError(
                    f"{call}: {key} is stored as {dtypes(key)} but {keys[0]} as "
                    f"{dtypes(keys[0])}; all of a block's experts must be stored alike"
                )


def stacks(experts: int, hidden: int, width: int) -> tuple[Stack, Stack]:
    return Stack(GATE_UP, experts, width, hidden), Stack(DOWN, experts, hidden, width)


def _stacked(parts: list[Tensor]) -> Tensor:
    if parts[0].itemsize > 1:
        return torch.stack(parts)
    return torch.stack([as_bits(part) for part in parts]).view(parts[0].dtype)


def _check_shape(call: str, key: str, weight: Tensor, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        raise ValueError(f"{call}: {key} has shape {list(weight.shape)}; it must be {list(shape)}")
