"""The parameter of a layer that holds FP8 weights only."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from octile.nn._weights.encoded import Change, Encoded, aten
from octile.nn._weights.format import BLOCK, E4M3, Format, as_bytes
from octile.nn._weights.rounding import Earlier, quantize

_ROW_MAJOR = Format()


class BlockScaled(Encoded):
    """What a whole FP8 weight and a shard of one have in common."""

    e4m3: Tensor
    """The data, arranged for the products."""
    scales: Tensor
    """The FP32 multiplier of each 128x128 block of the whole weight."""
    format: Format

    _is_param = True  # what `torch.nn.Parameter` marks a subclass with

    def _holding(self, e4m3: Tensor, scales: Tensor, dtype: torch.dtype) -> "BlockScaled":
        raise NotImplementedError

    def _with_contents(self, change: Change) -> "BlockScaled":
        return self._holding(change(self.e4m3), change(self.scales), self.dtype)

    def _applied(self, fn: Change) -> "BlockScaled | None":
        """What a function of `Module._apply` makes of this, or None if it changes nothing."""

        def moved(part: Tensor) -> Tensor:
            bits = part.view(torch.int32 if part.itemsize == 4 else torch.uint8)
            result = fn(bits)
            if result is bits or result.dtype != bits.dtype:  # `.type()` casts even integers
                return part.to(result.device)
            return result.view(part.dtype)

        dtype = fn(self.scales.new_empty(0, dtype=self.dtype)).dtype
        e4m3, scales = moved(self.e4m3), moved(self.scales)
        is_same = e4m3 is self.e4m3 and dtype == self.dtype
        return None if is_same else self._holding(e4m3, scales, dtype)

    def _copy_bits(self, other: "BlockScaled") -> None:
        self.e4m3.copy_(other.e4m3)
        self.scales.copy_(other.scales)
        torch.autograd.graph.increment_version(self.scales)  # which a dispatched write does not

    def _is_cut_like(self, other: Any) -> bool:
        is_alike = type(other) is type(self) and other.shape == self.shape
        return is_alike and self.format.has_blocks_of(other.format)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if op is aten.copy_.default and isinstance(args[0], cls) and args[0]._is_cut_like(args[1]):
            args[0]._copy_bits(args[1])
            return args[0]
        return super().__torch_dispatch__(op, types, args, kwargs)

    def element_size(self) -> int:
        return 1

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.e4m3.nbytes + self.scales.nbytes

    def data_ptr(self) -> int:
        """Tells weights apart, but is no valid address: a kernel would misread the data."""
        return self.e4m3.data_ptr() | 1 << 62

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle cannot read an e4m3 tensor back."""
        context = self.__tensor_flatten__()[1]
        return _unpickle, (type(self), as_bytes(self.e4m3), self.scales, context)


def _unpickle(cls: Any, bits: Tensor, scales: Tensor, context: Any) -> Any:
    return cls(bits.view(E4M3), scales, *context)


def new_block_scaled(
    cls: type[Encoded], e4m3: Tensor, scales: Tensor, format: Format, dtype: torch.dtype
) -> Any:
    *leading, rows, columns = e4m3.shape
    shape = (*leading, columns, rows) if format.transposed else e4m3.shape
    new: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=e4m3.device)
    new.e4m3, new.scales, new.format = e4m3, scales, format
    return new


class Fp8Weight(BlockScaled):
    """A weight that is stored as `e4m3` data and their `scales`, and whose value is their product.

    Octile's products use the two directly. Any other operation sees the real weight in `dtype`,
    and one that writes to it quantizes the result into the same memory.
    """

    def __new__(
        cls,
        e4m3: Tensor,
        scales: Tensor | None = None,
        format: Format = _ROW_MAJOR,
        dtype: torch.dtype = torch.bfloat16,
        requires_grad: bool = False,
    ) -> "Fp8Weight":
        # accelerate rebuilds a parameter as `type(old)(value, requires_grad=...)`.
        if isinstance(e4m3, Fp8Weight):
            return cls(e4m3.e4m3, e4m3.scales, e4m3.format, e4m3.dtype, requires_grad)
        if scales is None:
            raise ValueError(
                f"Fp8Weight: got {e4m3.dtype} data without scales; load weights with the layer's "
                "load_state_dict, or a whole model with octile.nn.from_pretrained"
            )
        new: Fp8Weight = new_block_scaled(cls, e4m3, scales, format, dtype)
        return new.requires_grad_() if requires_grad else new  # type: ignore[return-value]

    @classmethod
    def quantize(
        cls, values: Tensor, format: Format = _ROW_MAJOR, earlier: Earlier | None = None
    ) -> "Fp8Weight":
        return cls(*quantize(values, format, earlier), format, values.dtype)

    def dequantize(self) -> Tensor:
        return self.format.dequantize(self.e4m3, self.scales, self.dtype)

    def _holding(self, e4m3: Tensor, scales: Tensor, dtype: torch.dtype) -> "Fp8Weight":
        return Fp8Weight(e4m3, scales, self.format, dtype)

    def _updated(self, values: Tensor) -> "Fp8Weight":
        before = None if self.is_meta else self.dequantize().to(values.device)
        parts = quantize(values, self.format, Earlier(self.scales, self.dtype), before)
        return self._holding(*parts, values.dtype)

    def _encode(self, values: Tensor) -> None:
        self._copy_bits(self._updated(values))

    def _set_data(self, values: Tensor) -> None:
        if values.shape != self.shape or not values.is_floating_point() or values.itemsize == 1:
            raise ValueError(
                f"data: got {values.dtype} {list(values.shape)} for an FP8 weight of shape "
                f"{list(self.shape)}; assign the layer a new Parameter, or use load_state_dict"
            )
        # As in torch, the old memory is left as it is, for whoever has kept the old `data`.
        new: Any = values if self._is_cut_like(values) else self._updated(values.clone())
        if (new.device, new.dtype) == (self.device, self.dtype):
            self.e4m3, self.scales = new.e4m3, new.scales
        else:
            torch.utils.swap_tensors(self, self._holding(new.e4m3, new.scales, new.dtype))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if op.namespace == "octile" and (unpacked := _as_operands(op, args)) is not None:
            return op(*unpacked, **kwargs)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["e4m3", "scales"], (self.format, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> "Fp8Weight":
        return Fp8Weight(inner["e4m3"], inner["scales"], *context)


def has_plain_blocks(data: Tensor, format: Format) -> bool:
    """Whether the blocks are those that arranged `data` would have as one matrix."""
    return not format.halves or data.shape[-2] % (2 * BLOCK) == 0


def _as_operands(op: OpOverload, args: tuple[Any, ...]) -> list[Any] | None:
    """Spells a weight that was given to a product as its data and its scales."""
    names = [argument.name for argument in op._schema.arguments]
    for index, weight in enumerate(args[:-1]):
        if isinstance(weight, Fp8Weight) and names[index + 1].endswith("scales"):
            format, scales = weight.format, args[index + 1]
            is_told = scales is weight.scales or (
                scales is None and has_plain_blocks(weight, format)
            )
            if is_told and format.is_arranged:
                return [*args[:index], weight.e4m3, weight.scales, *args[index + 2 :]]
    return None
