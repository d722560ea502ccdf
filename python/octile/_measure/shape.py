"""The sizes of a product, and how users write them."""

import re
from collections.abc import Collection
from typing import NamedTuple

PRODUCTS = ("dense", "batched", "masked", "contiguous", "gated", "wgrad", "k_grouped", "list")
UNGROUPED = ("dense", "wgrad")


class Shape(NamedTuple):
    """For grouped operations, `m` (`k` for k_grouped) is the mean per group.

    For a whole layer, moe, the sizes are experts, tokens, intermediate width and hidden width.
    """

    op: str
    groups: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        if self.op == "dense":
            return sizes
        return f"{self.op}:{sizes}" if self.op == "wgrad" else f"{self.op}:{self.groups}x{sizes}"


def parse_shape(text: str, ops: Collection[str] = PRODUCTS) -> Shape:
    """Reads what `str(shape)` writes."""
    op, _, sizes = text.lower().rpartition(":")
    op = op or "dense"
    if op not in ops:
        raise ValueError(f"{op!r} is not one of {', '.join(ops)}")
    form = "MxNxK" if op in UNGROUPED else "GxMxNxK"
    parts = [part.strip() for part in re.split("[x,]", sizes)]
    if len(parts) != form.count("x") + 1 or not all(p.isdecimal() and int(p) for p in parts):
        raise ValueError(f"{text!r} is not {form} in positive whole numbers")
    return Shape(op, *([1] * (4 - len(parts))), *map(int, parts))
