"""A master weight as its products take it."""

from torch import Tensor

from octile.nn._weights.format import Format
from octile.nn._weights.weight import has_plain_blocks

Pair = tuple[Tensor, Tensor]
Operands = tuple[Pair, Pair]
"""A weight's e4m3 data and scales, and its transpose's."""


def products(arranged: Tensor, format: Format) -> tuple[Tensor, ...]:
    """The part for each product. Gate and up are apart where a block would straddle them."""
    return (arranged,) if has_plain_blocks(arranged, format) else arranged.chunk(2, 1)
