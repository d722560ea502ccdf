"""A master weight as its products take it."""

from torch import Tensor
from torch.nn import functional

from octile.nn._weights.format import BLOCK, E4M3, Format, as_bytes
from octile.nn._weights.weight import has_plain_blocks

Pair = tuple[Tensor, Tensor]
Operands = tuple[Pair, Pair]
"""A weight's e4m3 data and scales, and its transpose's."""

_PITCH_BYTES = 16


def products(arranged: Tensor, format: Format) -> tuple[Tensor, ...]:
    """The part for each product. Gate and up are apart where a block would straddle them."""
    return (arranged,) if has_plain_blocks(arranged, format) else arranged.chunk(2, 1)


def with_quantizers_pitch(data_t: Tensor) -> Tensor:
    """Rows as far apart as `quantize_transposed` puts them, where a plan could tell otherwise.

    Another plan may split K differently, and so change a result's last bits.
    """
    length = data_t.shape[-1]
    padding = -length % _PITCH_BYTES
    if length % BLOCK == 0 or data_t.stride()[-2:] == (length + padding, 1):
        return data_t
    return functional.pad(as_bytes(data_t), (0, padding)).contiguous().view(E4M3)[..., :length]
