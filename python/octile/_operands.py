"""What the operations take and return, and the memory that they need."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 128


class Quantized(NamedTuple):
    """e4m3 data, and the scales that multiply them."""

    data: Tensor
    scales: Tensor


Operand = Tensor | tuple[Tensor, Tensor | None]
"""A `(data, scales)` pair. A tensor alone has no scales."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def require_tensor(call: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{call}: {name} is a {type(value).__name__}; it must be a tensor")
    return value


def split(call: str, name: str, operand: Operand | None) -> tuple[Tensor, Tensor | None]:
    if isinstance(operand, (tuple, list)):
        if len(operand) == 2 and isinstance(operand[0], Tensor):
            return operand
    elif isinstance(operand, Tensor):
        return operand, None
    raise TypeError(
        f"{call}: {name} is a {type(operand).__name__}; it must be a (data, scales) pair of tensors"
    )


def new_output(
    call: str, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None, accumulate: bool
) -> Tensor:
    if accumulate:
        raise ValueError(f"{call}: accumulate is set but there is no out to add to; pass out")
    return like.new_empty(shape, dtype=dtype or torch.bfloat16)


def check_out_dtype(call: str, out: Tensor, dtype: torch.dtype) -> None:
    if require_tensor(call, "out", out).dtype != dtype:
        raise ValueError(f"{call}: out has dtype {out.dtype} but out_dtype is {dtype}; drop one")


def new_scratch(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def call_with_scratch(function: Callable[..., Any], *arguments: object) -> None:
    """Calls a product whose first argument is a tensor, again with scratch if it asks for some."""
    needed = function(*arguments)
    if needed:
        function(*arguments, new_scratch(arguments[0], needed))  # type: ignore[arg-type]
