"""The tensors that operations take: torch's, where it is installed, and CuPy's and NumPy's."""

import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

HAS_TORCH = importlib.util.find_spec("torch") is not None

Contents = Literal["fp8", "scales", "scratch", "routing", "output"]

if TYPE_CHECKING or HAS_TORCH:
    import torch
    from torch import Tensor as Tensor

    DType = torch.dtype
    _TORCH_DTYPES = {
        "fp8": torch.float8_e4m3fn,
        "scales": torch.float32,
        "scratch": torch.uint8,
        "routing": torch.int32,
        "output": torch.bfloat16,
    }
else:

    class Tensor:
        """Stands for torch's in annotations and type checks."""

    class DType:
        """Stands for torch's in annotations."""


# CuPy and NumPy have neither e4m3 nor bfloat16 of their own.
_ARRAY_DTYPES = {
    "fp8": "uint8",
    "scales": "float32",
    "scratch": "uint8",
    "routing": "int32",
    "output": "float32",
}


def array_module(value: object) -> ModuleType | None:
    """CuPy or NumPy, if `value` is one of its arrays."""
    for name in ("cupy", "numpy"):
        module = sys.modules.get(name)
        if module is not None and isinstance(value, module.ndarray):
            return module
    return None


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or array_module(value) is not None


def _empty_array(like: Any, shape: Sequence[int], dtype: object) -> Any:
    module: Any = array_module(like)
    if module.__name__ == "numpy":
        return module.empty(shape, dtype)
    with like.device:
        return module.empty(tuple(shape), dtype)


def empty(
    like: Tensor, shape: Sequence[int], contents: Contents, dtype: DType | None = None
) -> Tensor:
    """Allocates in `like`'s framework, on its device. `contents` gives the default type."""
    if isinstance(like, Tensor):
        # By keyword, `size` is parsed a microsecond sooner.
        return like.new_empty(size=shape, dtype=dtype or _TORCH_DTYPES[contents])
    return _empty_array(like, shape, _ARRAY_DTYPES[contents] if dtype is None else dtype)


def lesser(a: int, b: int) -> int:
    """`min`, which on torch.compile's symbolic sizes would tie a graph to one of the two."""
    if HAS_TORCH and torch.compiler.is_dynamo_compiling():  # which refuses `sym_min` of constants
        return min(a, b)  # and makes this symbolic itself
    return torch.sym_min(a, b) if HAS_TORCH else min(a, b)
