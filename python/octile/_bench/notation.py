"""Shapes as users write them."""

import re
from collections.abc import Collection

from octile._bench.suites import Shape
from octile._bench.workloads import BUILDERS

UNGROUPED = ("dense", "wgrad")


def parse_shape(text: str, ops: Collection[str] = tuple(BUILDERS)) -> Shape:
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
