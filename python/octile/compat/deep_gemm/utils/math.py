"""`deep_gemm.utils.math`: rounding, and casts to e4m3 by Octile's quantizer."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from octile._operands import BLOCK
from octile._ops.quantize import quantize
from octile.compat.deep_gemm._arguments import Block, Pair, require_tensor
from octile.compat.deep_gemm._fallback import forwarder

__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
]
__getattr__ = forwarder(globals())

_FRACTION_BITS = 23
_AMAX_FLOOR = 1e-4


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return x + -x % y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Rounds magnitudes up to a power of two from 2^-126 to 2^127."""
    magnitudes = x.float().abs().nan_to_num(2.0**127).clamp(2.0**-126, 2.0**127)
    fraction = (1 << _FRACTION_BITS) - 1
    return ((magnitudes.view(torch.int32) + fraction) & ~fraction).view(torch.float32)


def _cast(call: str, x: Tensor, block: Block, power_of_two: bool) -> Pair:
    if x.ndim != 2:
        raise ValueError(f"{call}: x has shape {list(x.shape)}; it must be a matrix")
    height, width = block
    if width == BLOCK:
        return quantize(x, block, amax_floor=_AMAX_FLOOR, power_of_two=power_of_two)
    if not 0 < width < BLOCK:
        raise ValueError(f"{call}: gran_k is {width}; it must be 1 to 128")
    # Each smaller block becomes a matrix of its own, which then gets one scale.
    rows, columns = x.shape
    grid = ceil_div(rows, height), ceil_div(columns, width)
    padded = pad(x, (0, -columns % width, 0, -rows % height))
    tiles = padded.reshape(grid[0], height, grid[1], width).transpose(1, 2).flatten(0, 1)
    data, scales = quantize(
        tiles, (BLOCK, BLOCK), amax_floor=_AMAX_FLOOR, power_of_two=power_of_two
    )
    data = data.unflatten(0, grid).transpose(1, 2).reshape(padded.shape)
    return data[:rows, :columns].contiguous(), scales.view(grid)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Pair:
    """One scale for each `gran_k` columns of a row. Packed scales are four exponents an int32."""
    call = "per_token_cast_to_fp8"
    data, scales = _cast(call, require_tensor(call, "x", x), (1, gran_k), use_ue8m0)
    if not use_packed_ue8m0:
        return data, scales
    if not use_ue8m0 or scales.shape[1] % 4 != 0:
        raise ValueError(
            f"{call}: use_ue8m0 is {use_ue8m0} and a row has {scales.shape[1]} scales; "
            "use_packed_ue8m0 needs use_ue8m0 and a multiple of 4"
        )
    return data, scales.to(torch.float8_e8m0fnu).view(torch.int32)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Pair:
    """One scale for each `gran_k` x `gran_k` block."""
    call = "per_block_cast_to_fp8"
    return _cast(call, require_tensor(call, "x", x), (gran_k, gran_k), use_ue8m0)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Pair:
    """One scale for each `gran_k` rows of a column."""
    call = "per_channel_cast_to_fp8"
    data, scales = _cast(call, require_tensor(call, "x", x).t(), (1, gran_k), use_ue8m0)
    return data.T.contiguous(), scales.T.contiguous()
