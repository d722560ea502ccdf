"""What the operations take and return, and the memory that they need."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from octile._runtime.frameworks import DType, Tensor, empty, is_tensor

BLOCK = 128
DEFAULT_AMAX_FLOOR = 1e-4


class Quantized(NamedTuple):
    """e4m3 data, and the scales that multiply them."""

    data: Tensor
    scales: Tensor


Operand = Tensor | tuple[Tensor, Tensor | None]
"""A `(data, scales)` pair. A tensor alone has no scales."""


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def require_tensor(call: str, name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not is_tensor(value):
        raise TypeError(f"{call}: {name} is a {type(value).__name__}; it must be a tensor")
    return cast(Tensor, value)


def split(call: str, name: str, operand: Operand | None) -> tuple[Tensor, Tensor | None]:
    if isinstance(operand, (tuple, list)):
        if len(operand) == 2 and (isinstance(operand[0], Tensor) or is_tensor(operand[0])):
            return operand
    elif operand is not None and is_tensor(operand):
        return operand, None
    raise TypeError(
        f"{call}: {name} is a {type(operand).__name__}; it must be a (data, scales) pair of tensors"
    )


def new_output(
    call: str, like: Tensor, shape: Sequence[int], dtype: DType | None, accumulate: bool
) -> Tensor:
    if accumulate:
        raise ValueError(f"{call}: accumulate is set but there is no out to add to; pass out")
    return empty(like, shape, "output", dtype)


def check_out_dtype(call: str, out: Tensor, dtype: DType) -> None:
    if require_tensor(call, "out", out).dtype != dtype:
        raise ValueError(f"{call}: out has dtype {out.dtype} but out_dtype is {dtype}; drop one")
