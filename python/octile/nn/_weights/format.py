"""How a layer's weight is cut into blocks, and arranged for the products."""

from typing import NamedTuple

import torch
from torch import Tensor

import octile

BLOCK = 128
WEIGHT_BLOCK = (BLOCK, BLOCK)
E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def as_bytes(data: Tensor) -> Tensor:
    """Many operations and collectives take bytes but not e4m3, and no cast touches them."""
    return data.view(torch.uint8)


class Format(NamedTuple):
    """The products take `[..., outputs, inputs]`, with a gated weight's gate rows first.

    Attributes:
        transposed: The model's weight is `[..., inputs, outputs]`.
        interleaved: The model's gate and up outputs alternate.
        halves: Gate and up each have blocks of their own, as when they are stored apart.
        power_of_two: Scales are powers of two, the activations' too.
    """

    transposed: bool = False
    interleaved: bool = False
    halves: bool = False
    power_of_two: bool = False

    @property
    def is_arranged(self) -> bool:
        """Whether the model's order is the products'."""
        return not (self.transposed or self.interleaved)

    def has_blocks_of(self, other: "Format") -> bool:
        return self._replace(power_of_two=other.power_of_two) == other

    def arrange(self, weight: Tensor) -> Tensor:
        """From the model's order to the products'."""
        weight = weight.mT if self.transposed else weight
        if self.interleaved:
            return torch.unflatten(weight, -2, (-1, 2)).transpose(-3, -2).flatten(-3, -2)
        return weight

    def restore(self, arranged: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        if self.interleaved:
            arranged = torch.unflatten(arranged, -2, (2, -1)).transpose(-3, -2).flatten(-3, -2)
        return arranged.mT if self.transposed else arranged

    def matrices(self, arranged: Tensor) -> Tensor:
        """Data or scales as `[count, rows, columns]`, where no block spans two matrices."""
        if self.halves:
            return torch.unflatten(arranged, 1, (2, -1)).flatten(0, 1)
        return arranged if arranged.ndim == 3 else arranged[None]

    def joined(self, matrices: Tensor, ndim: int) -> Tensor:
        """The inverse of `matrices`."""
        if self.halves:
            return torch.unflatten(matrices, 0, (-1, 2)).flatten(1, 2)
        return matrices if ndim == 3 else matrices[0]

    def scales_shape(self, arranged_shape: tuple[int, ...]) -> tuple[int, ...]:
        *leading, rows, columns = arranged_shape
        return *leading, 2 * blocks(rows // 2) if self.halves else blocks(rows), blocks(columns)

    def block_indices(self, shape: tuple[int, ...], axis: int) -> Tensor:
        """For each index along an axis of the model's weight, the index of its scale."""
        indices, size = torch.arange(shape[axis], device="cpu"), shape[axis]
        if axis < len(shape) - 2:
            return indices
        if not self.halves or (axis == len(shape) - 1) != self.transposed:
            return indices // BLOCK
        if self.interleaved:
            return indices % 2 * blocks(size // 2) + indices // 2 // BLOCK
        return indices // (size // 2) * blocks(size // 2) + indices % (size // 2) // BLOCK

    def dequantize(self, data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The contiguous weight, in the model's order."""
        operand = self.matrices(data), self.matrices(scales)
        values = octile.dequantize(
            operand, out_dtype=dtype if dtype in PLAIN_DTYPES else torch.float
        )
        return self.restore(self.joined(values, data.ndim)).to(dtype).contiguous()
