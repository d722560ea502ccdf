"""A master weight that FSDP has gathered in FP8."""

from typing import Any

import torch
from torch import Tensor

from octile.nn._training.operands import Operands, products
from octile.nn._weights.encoded import Change, Encoded
from octile.nn._weights.format import Format
from octile.nn._weights.weight import new_block_scaled


class GatheredWeight(Encoded):
    """Reads like an `Fp8Weight`, but has a gradient, which FSDP takes to the master's shards."""

    e4m3: Tensor
    scales: Tensor
    format: Format

    def __new__(
        cls, e4m3: Tensor, scales: Tensor, format: Format, dtype: torch.dtype
    ) -> "GatheredWeight":
        weight: GatheredWeight = new_block_scaled(cls, e4m3, scales, format, dtype)
        return weight

    def operands(self) -> list[Operands]:
        """Views, so that the backward pass holds no memory while FSDP has freed the weight."""
        data = products(self.e4m3, self.format)
        pairs = zip(data, self.scales.chunk(len(data), 1), strict=True)
        return [((part, scales), (part.mT, scales.mT)) for part, scales in pairs]

    def dequantize(self) -> Tensor:
        return self.format.dequantize(self.e4m3, self.scales, self.dtype)

    def _with_contents(self, change: Change) -> "GatheredWeight":
        return GatheredWeight(change(self.e4m3), change(self.scales), self.format, self.dtype)

    def _encode(self, values: Tensor) -> None:
        raise RuntimeError(
            "a weight that was gathered in FP8 is a copy, and cannot be changed; "
            "call reshard() on its module, and change the master weight"
        )

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["e4m3", "scales"], (self.format, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> Tensor:
        return GatheredWeight(inner["e4m3"], inner["scales"], *context)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: GatheredWeight) -> Tensor:
        ctx.format = weight.format
        return weight.scales.new_empty((), dtype=weight.dtype).expand(weight.e4m3.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        restored: Tensor = ctx.format.restore(grad)
        return restored


def stand_in(weight: GatheredWeight) -> Tensor:
    """Has the arranged weight's shape and type, and passes its gradient on. It has no values."""
    result: Tensor = _StandIn.apply(weight)  # type: ignore[no-untyped-call]
    return result
