"""What a module's forward method gets in place of an input that only Octile's layers read."""

from typing import Any

from torch import Tensor

import octile
from octile import Quantized

METADATA = frozenset({"device", "dim", "dtype", "ndim", "shape", "size"})


class SharedInput:
    """Lives for one call. It is no tensor, so any other use of it is an error."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._quantized: dict[bool, Quantized] = {}
        self._transposed: dict[bool, Quantized] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in METADATA:
            raise AttributeError(f"an input that FP8 layers share has no {name}")
        return getattr(self.values, name)

    def quantized(self, power_of_two: bool) -> Quantized:
        if power_of_two not in self._quantized:
            self._quantized[power_of_two] = octile.quantize(self.values, power_of_two=power_of_two)
        return self._quantized[power_of_two]

    def matrices(
        self, matrix: Tensor, with_transpose: bool, power_of_two: bool
    ) -> tuple[Quantized, Quantized | tuple[None, None]]:
        """For a call with gradients, which takes the values as `matrix`."""
        if with_transpose and power_of_two not in self._transposed:
            both = octile.quantize_with_transpose(matrix, power_of_two=power_of_two)
            self._quantized[power_of_two], self._transposed[power_of_two] = both
        elif power_of_two not in self._quantized:
            self._quantized[power_of_two] = octile.quantize(matrix, power_of_two=power_of_two)
        transposed = self._transposed[power_of_two] if with_transpose else (None, None)
        return self._quantized[power_of_two], transposed
