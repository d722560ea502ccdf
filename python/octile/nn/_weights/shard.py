"""One process's part of an FP8 weight.

Shards may be cut anywhere, also inside a block. So each has its own data but all of the scales,
which are 4096 times smaller than the whole weight's data.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from octile.nn._weights.encoded import aten
from octile.nn._weights.format import E4M3, Format, as_bytes
from octile.nn._weights.weight import BlockScaled, Fp8Weight, new_block_scaled

Runs = tuple[tuple[int, int], ...]
"""Indices along an axis, as the start and the length of each run of consecutive ones."""


def runs_of(indices: Tensor) -> Runs:
    starts, lengths = (indices - torch.arange(len(indices), device="cpu")).unique_consecutive(
        return_counts=True
    )
    starts = starts + lengths.cumsum(0) - lengths
    return tuple(zip(starts.tolist(), lengths.tolist(), strict=True)) or ((0, 0),)


def take(tensor: Tensor, runs_by_axis: tuple[Runs, ...]) -> Tensor:
    for axis, runs in enumerate(runs_by_axis):
        parts = [tensor.narrow(axis, start, length) for start, length in runs]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
    return tensor


class Region(NamedTuple):
    """Where a shard lies in the whole weight, along the model's axes."""

    whole_shape: tuple[int, ...]
    elements: tuple[Runs, ...]
    blocks: tuple[Runs, ...] | None
    """The scales that make the shard a weight of its own, unless it is cut inside a block."""

    @classmethod
    def of(
        cls, format: Format, whole_shape: tuple[int, ...], elements: tuple[Runs, ...]
    ) -> "Region":
        region = cls(whole_shape, elements, None)
        shape = tuple(sum(length for _, length in runs) for runs in elements)
        blocks = []
        for axis in range(len(shape)):
            own, whole = format.block_indices(shape, axis), region.block_indices(format, axis)
            pairs = sorted(set(zip(own.tolist(), whole.tolist(), strict=True)))
            if len(pairs) != len(own.unique()):
                return region
            blocks.append(runs_of(torch.tensor([pair[1] for pair in pairs], device="cpu").long()))
        return region._replace(blocks=tuple(blocks))

    def block_indices(self, format: Format, axis: int) -> Tensor:
        return take(format.block_indices(self.whole_shape, axis), (self.elements[axis],))


class Fp8Shard(BlockScaled):
    """The local tensor of a frozen weight that is a DTensor."""

    region: Region

    def __new__(
        cls, e4m3: Tensor, scales: Tensor, format: Format, dtype: torch.dtype, region: Region
    ) -> "Fp8Shard":
        shard: Fp8Shard = new_block_scaled(cls, e4m3, scales, format, dtype)
        shard.region = region
        return shard

    def _holding(self, e4m3: Tensor, scales: Tensor, dtype: torch.dtype) -> "Fp8Shard":
        return Fp8Shard(e4m3, scales, self.format, dtype, self.region)

    def _is_cut_like(self, other: object) -> bool:
        return super()._is_cut_like(other) and other.region == self.region  # type: ignore[attr-defined]

    def _swap_axes(self, scales: Tensor) -> Tensor:
        return scales.mT if self.format.transposed else scales

    def dequantize(self) -> Tensor:
        multipliers = self._swap_axes(self.scales)
        for axis in range(self.ndim):
            indices = self.region.block_indices(self.format, axis).to(self.device)
            multipliers = multipliers.index_select(axis, indices)
        return (self.format.restore(self.e4m3).float() * multipliers).to(self.dtype).contiguous()

    def as_weight(self) -> Tensor:
        """What a product can take. A shard that is cut inside a block must be quantized anew."""
        if self.region.blocks is None:
            return self.dequantize()
        scales = self._swap_axes(take(self._swap_axes(self.scales), self.region.blocks))
        return Fp8Weight(self.e4m3, scales, self.format, self.dtype)

    def _encode(self, values: Tensor) -> None:
        raise RuntimeError(
            "a sharded FP8 weight cannot be changed in place, since processes share its scales; "
            "use load_state_dict, or change it between convert(model, trainable=True) and "
            "convert(model)"
        )

    def _resized(self, shape: tuple[int, ...]) -> Tensor:
        """The bytes in the model's order, cut or padded to `shape`."""
        bits = self.format.restore(as_bytes(self.e4m3))
        pairs = zip(reversed(shape), reversed(self.shape), strict=True)
        padding = [amount for new, old in pairs for amount in (0, new - old)]
        return torch.nn.functional.pad(bits, padding) if any(padding) else bits

    def _arranged(self, bits: Tensor) -> Tensor:
        return self.format.arrange(bits).contiguous().view(E4M3)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # FSDP pads an uneven shard: it copies it to the first rows of zeros, and keeps those rows.
        if isinstance(shard := args[0], Fp8Shard):
            if op is aten.new_zeros.default and shard._is_padded_to(args[1]):
                zeros = shard._arranged(torch.zeros_like(shard._resized(args[1])))
                return shard._holding(zeros, shard.scales.clone(), shard.dtype)
            if op is aten.slice.Tensor and args[1:] == (0, 0, shard._own_rows()):
                axis = 1 if shard.format.transposed and shard.ndim == 2 else 0
                return shard._holding(
                    shard.e4m3.narrow(axis, 0, args[3]), shard.scales, shard.dtype
                )
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _own_rows(self) -> int:
        return sum(length for _, length in self.region.elements[0])

    def _is_padded_to(self, shape: list[int]) -> bool:
        return (
            tuple(shape[1:]) == self.shape[1:]
            and len(self) < shape[0] <= self.region.whole_shape[0]
        )

    def untyped_storage(self) -> torch.UntypedStorage:
        # torch.compile cannot make a stand-in for a wrapper that shares its contents' memory.
        is_traced = torch._guards.CompileContext.try_get() is not None
        return super().untyped_storage() if is_traced else self.e4m3.untyped_storage()

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], Any]:
        sizes = zip(self.shape, shape, strict=True)
        padded = tuple(own if own == full else -(-full // mesh.size()) for own, full in sizes)
        return (self._resized(padded).contiguous(),), (mesh, shape)

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        mesh, shape = metadata
        e4m3 = self._arranged(gathered[0].view(-1)[: shape.numel()].view(shape))
        is_copy = e4m3.data_ptr() != gathered[0].data_ptr()
        if out is not None:
            out = getattr(out, "_local_tensor", out)
            # Through `data`, which has a version of its own: the backward pass has saved these.
            out.scales.data.copy_(self.scales)
            if is_copy:
                out.e4m3.data.copy_(e4m3)
            return None
        parts = e4m3, self.scales.to(e4m3.device, copy=True), self.format, dtype
        is_whole = shape == self.region.whole_shape  # or else tensor parallelism splits it too
        weight = Fp8Weight(*parts) if is_whole else Fp8Shard(*parts, self._joined_region(mesh))
        return weight, (e4m3,) if is_copy else ()

    def _joined_region(self, mesh: Any) -> Region:
        shards: list[Any] = [None] * mesh.size()
        torch.distributed.all_gather_object(shards, self.region.elements, mesh.get_group())
        elements = (
            runs[0] if len(set(runs)) == 1 else sum(runs, ()) for runs in zip(*shards, strict=True)
        )
        return Region.of(self.format, self.region.whole_shape, tuple(elements))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["e4m3", "scales"], (self.format, self.dtype, self.region)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> "Fp8Shard":
        return Fp8Shard(inner["e4m3"], inner["scales"], *context)
