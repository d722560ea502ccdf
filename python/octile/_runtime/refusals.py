"""Checks on tensors that never reach the library, which does all the other checking."""

from collections.abc import Iterable, Iterator
from typing import Any

from octile._frameworks import DType, Tensor, array_module
from octile._runtime.arrays import leaves
from octile._runtime.kinds import Fields
from octile._runtime.visibility import is_plain


class Refusals:
    """Each check takes all of a call's fields, the results' first."""

    def __init__(self, call: str, names: Iterable[str]) -> None:
        self._call = call
        self._names = [name.removesuffix(".tensor").replace(".", "'s ") for name in names]

    def _named(self, fields: Fields) -> Iterator[tuple[str, Any]]:
        for name, field in zip(self._names, fields, strict=False):
            for value in leaves([field]):
                yield name, value

    def _tensors(self, fields: Fields) -> list[tuple[str, Tensor]]:
        return [(name, value) for name, value in self._named(fields) if isinstance(value, Tensor)]

    def check_devices(self, fields: Fields) -> None:
        """One meta tensor is enough for torch to skip the work."""
        # The caller may not have given the results, so the inputs are compared first.
        tensors = sorted(self._tensors(fields), key=lambda named: named[0].startswith("out"))
        for name, tensor in tensors[1:]:
            if tensor.device != tensors[0][1].device:
                raise ValueError(
                    f"{self._call}: {name} is on {tensor.device} but {tensors[0][0]} is on "
                    f"{tensors[0][1].device}; move them to one device"
                ) from None

    def check_memory(self, fields: Fields) -> None:
        """Names what keeps a tensor from being handed over."""
        for name, tensor in reversed(self._tensors(fields)):  # new results take after an input
            if tensor.is_nested or str(tensor.layout) != "torch.strided":
                kind = "nested" if tensor.is_nested else "sparse"
                raise TypeError(f"{self._call}: {name} is {kind}; make it dense") from None
            if type(tensor) is Tensor and tensor.numel() and not tensor.untyped_storage().nbytes():
                raise ValueError(f"{self._call}: {name}'s memory has been freed") from None
        self.check_devices(fields)

    def check_out_dtype(self, fields: Fields, out_dtype: object) -> None:
        """Arrays' libraries take many things for a type, and torch only its own."""
        if self._tensors(fields) and not isinstance(out_dtype, DType | None):
            raise TypeError(
                f"{self._call}: out_dtype is {out_dtype!r}; it must be a torch dtype, such as "
                "torch.bfloat16"
            ) from None

    def check_mixture(self, fields: Fields) -> None:
        """A call with arrays goes around torch, so nothing may depend on torch seeing it."""
        tensors = [tensor for _, tensor in self._tensors(fields)]
        if not tensors or is_plain(tensors):
            return
        for name, value in self._named(fields):
            if module := array_module(value):
                raise TypeError(
                    f"{self._call}: {name} is a {module.__name__} array, among torch tensors that "
                    "are traced, need a gradient or are otherwise special; make it a torch tensor"
                )
