"""A stack of experts as checkpoints store it: `0.gate_proj.weight` and so on, each apart."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile.nn._weights import stored
from octile.nn._weights.entry import StateEntry
from octile.nn._weights.format import Format
from octile.nn._weights.stored import SCALES, Stored

PROJECTIONS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
"""Each stack, and the matrices that an expert has in it."""


class Matrices(NamedTuple):
    prefix: str
    name: str
    like: Any
    """The stack that the layer holds."""
    format: Format

    @property
    def keys(self) -> list[str]:
        """In the order of `Format.matrices`."""
        experts, projections = range(len(self.like)), PROJECTIONS[self.name]
        return [f"{self.prefix}{e}.{part}.weight" for e in experts for part in projections]

    def pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each key's data and scales, as views."""
        parts = map(self.format.matrices, (self.like.e4m3, self.like.scales))
        return dict(zip(self.keys, zip(*parts, strict=True), strict=True))

    def entries(self, scales_dtype: torch.dtype) -> dict[str, Tensor]:
        entries: dict[str, Tensor] = {}
        scales = stored.scales_entry(self.format.matrices(self.like.scales), scales_dtype)
        scales = scales if isinstance(scales, StateEntry) else StateEntry(scales)
        for (key, (data, _)), matrix_scales in zip(self.pairs().items(), scales, strict=True):
            entries[key], entries[key + SCALES] = StateEntry(data), matrix_scales
        return entries

    def of(self, expert: int) -> dict[str, SimpleNamespace]:
        """One expert's matrices, as attributes that follow the keys."""
        names = PROJECTIONS[self.name]
        data, scales = (
            part[expert].chunk(len(names)) for part in (self.like.e4m3, self.like.scales)
        )
        return {
            name: SimpleNamespace(weight=StateEntry(matrix), weight_scale_inv=matrix_scales)
            for name, matrix, matrix_scales in zip(names, data, scales, strict=True)
        }

    def read(self, call: str, tensors: Mapping[str, Tensor]) -> Stored | None:
        """Returns None if `tensors` has none of the matrices."""
        found: dict[str, Any] = {key: tensors.get(key) for key in self.keys}
        if all(matrix is None for matrix in found.values()):
            return None
        scales: dict[str, Any] = {key: tensors.get(key + SCALES) for key in found}
        self._check(call, found, scales)

        format = self.format._replace(halves=len(PROJECTIONS[self.name]) == 2)
        data = format.joined(stored.stack(list(found.values())), 3)
        if scales[self.keys[0]] is None:
            return Stored(format.restore(data).contiguous())
        joined = format.joined(stored.stack(list(scales.values())), 3)
        return stored.from_arranged(call, self.keys[0], data, joined, format, self.like.dtype)

    def _check(self, call: str, found: dict[str, Any], scales: dict[str, Any]) -> None:
        def dtypes(key: str) -> list[torch.dtype]:
            return [part.dtype for part in (found[key], scales[key]) if part is not None]

        rows, columns = self.like.shape[:0:-1] if self.format.transposed else self.like.shape[1:]
        shape, first = (rows // len(PROJECTIONS[self.name]), columns), next(iter(found))
        for key, matrix in found.items():
            if matrix is None:
                raise ValueError(f"{call}: {key} is missing; load all of a block's experts at once")
            stored.check_shape(call, key, matrix, shape)
            stored.check_types(call, key, matrix, scales[key])
            if scales[key] is not None:
                stored.check_scales(call, key, matrix, scales[key], Format())
            if dtypes(key) != dtypes(first):
                raise ValueError(
                    f"{call}: {key} is stored as {dtypes(key)} but {first} as {dtypes(first)}; "
                    "all of a block's experts must be stored alike"
                )
