"""Names the limit behind a result that could not be allocated.

The library enforces the limits, but sees a call only once its results exist. So these run after an
allocation has failed, which costs a good call nothing. If none objects, that failure stands.
"""

import math
from collections.abc import Sequence

from octile._operands import ceil_div

ALLOCATION_ERRORS = (RuntimeError, MemoryError)
"""torch's, and those of CuPy and NumPy."""

TILE_ROWS = 16

# As in include/octile/tensor.h and moe.h.
_MAX_EXTENT = 2**30
_MAX_GROUPS = 2**16
_MAX_TOP_K = 256


def check_extents(call: str, **shapes: Sequence[int]) -> None:
    for name, shape in shapes.items():
        if max((*shape, math.prod(shape[:-1]))) > _MAX_EXTENT:
            raise ValueError(
                f"{call}: {name} has shape {list(shape)}; "
                f"its rows and its columns must each number 0 to {_MAX_EXTENT}"
            ) from None


def check_groups(call: str, name: str, groups: int) -> None:
    if groups > _MAX_GROUPS:
        raise ValueError(
            f"{call}: {name} has {groups} groups; at most {_MAX_GROUPS} are supported"
        ) from None


def check_tiles(call: str, matrices: int, rows: int, columns: int, tile_rows: int) -> None:
    tiles = matrices * ceil_div(rows, tile_rows) * ceil_div(columns, 32)
    if tiles > _MAX_EXTENT:
        raise ValueError(
            f"{call}: the output could need {tiles} tiles of {tile_rows} x 32, and at most "
            f"{_MAX_EXTENT} are supported; split the call"
        ) from None


def check_product(
    call: str, a: Sequence[int], b: Sequence[int], is_gated: bool, tile_rows: int = TILE_ROWS
) -> None:
    """Takes the shapes of the operands' data."""
    check_extents(call, a=a, b=b)
    if len(b) < 2:
        return
    is_batched = len(a) == len(b) == 3
    matrices, rows = a[:2] if is_batched else (1, math.prod(a[:-1]))
    check_tiles(call, matrices, rows, b[-2] // 2 if is_gated else b[-2], tile_rows)


def check_choices(call: str, name: str, shape: Sequence[int], hidden: int) -> None:
    if len(shape) != 2:
        return
    tokens, top_k = shape
    if top_k > _MAX_TOP_K or tokens * top_k > _MAX_EXTENT or tokens * hidden > 2**40:
        raise ValueError(
            f"{call}: {name} has shape {list(shape)}; at most {_MAX_TOP_K} choices a token, "
            f"{_MAX_EXTENT} in all and 2^40 elements of tokens are supported; split the call"
        ) from None
