"""`deep_gemm.utils.math`: rounding, and casts to e4m3 by Octile's quantizer."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from octile._operands import BLOCK
from octile._ops.quantize import quantize
from octile.compat.deep_gemm._arguments import Block, Pair, require_tensor
from octile.compat.deep_gemm._missing_names import forwarder
from octile.compat.deep_gemm._serving import Unserved, refuse_obstacles, serving
from octile.compat.deep_gemm._settings import settings

__all__ = [
    "align",
    "cast_back_from_fp8",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
    "unpack_ue8m0_from_int",
]
__getattr__ = forwarder(globals())

_FRACTION_BITS = 23
_AMAX_FLOOR = 1e-4
_SCALES_IN_AN_INT32 = 4


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return x + -x % y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Rounds magnitudes up to a power of two from 2^-126 to 2^127."""
    magnitudes = x.float().abs().nan_to_num(2.0**127).clamp(2.0**-126, 2.0**127)
    fraction = (1 << _FRACTION_BITS) - 1
    return ((magnitudes.view(torch.int32) + fraction) & ~fraction).view(torch.float32)


def _quantize(x: Tensor, block: Block, power_of_two: bool) -> Pair:
    data, scales = quantize(
        x, block, amax_floor=_AMAX_FLOOR, power_of_two=power_of_two, pdl=settings.pdl
    )
    return data, scales


def _matrix(x: Tensor) -> Tensor:
    if require_tensor("x", x).ndim != 2:
        raise ValueError(f"x has shape {list(x.shape)}; it must be a matrix")
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise Unserved(f"x has dtype {x.dtype}, and not bfloat16, float16 or float32")
    refuse_obstacles(x=x)
    return x


def _cast(x: Tensor, block: Block, power_of_two: bool) -> Pair:
    height, width = block
    if width == BLOCK:
        return _quantize(x, block, power_of_two)
    if width < 1:
        raise ValueError(f"gran_k is {width}; it must be positive")
    if width > BLOCK:
        raise Unserved(f"gran_k is {width}, which is over 128")
    # Each smaller block becomes a matrix of its own, which then gets one scale.
    rows, columns = x.shape
    grid = ceil_div(rows, height), ceil_div(columns, width)
    padded = pad(x, (0, -columns % width, 0, -rows % height))
    tiles = padded.reshape(grid[0], height, grid[1], width).transpose(1, 2).flatten(0, 1)
    data, scales = _quantize(tiles, (BLOCK, BLOCK), power_of_two)
    data = data.view(*grid, height, width).transpose(1, 2).reshape(padded.shape)
    return data[:rows, :columns].contiguous(), scales.view(grid)


def _packed(scales: Tensor) -> Tensor:
    """Each row is first filled up with scales of 1."""
    *leading, count = scales.shape
    words = ceil_div(count, _SCALES_IN_AN_INT32)
    padded = pad(scales, (0, -count % _SCALES_IN_AN_INT32), value=1.0)
    exponents = (padded.view(torch.int32) >> _FRACTION_BITS).to(torch.uint8)
    return exponents.reshape(-1, _SCALES_IN_AN_INT32).view(torch.int32).view(*leading, words)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """The exponents of float32 powers of two, four to an int32. It waits for the GPU."""
    label = "pack_ue8m0_to_int: x"
    if (
        require_tensor(label, x).dtype != torch.float32
        or x.ndim == 0
        or x.shape[-1] % _SCALES_IN_AN_INT32 != 0
    ):
        raise ValueError(
            f"{label} is {x.dtype} of shape {list(x.shape)}; it must be float32, with a multiple "
            "of 4 columns"
        )
    packed = _packed(x)
    if not torch.equal(unpack_ue8m0_from_int(packed), x):
        raise ValueError(f"{label} has a value that is not a power of two; use ceil_to_ue8m0")
    return packed


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """The float32 scales whose exponents are the bytes of `packed_sf`."""
    exponents = packed_sf.contiguous().view(torch.uint8)
    return (exponents.int() << _FRACTION_BITS).view(torch.float32)


@serving
def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Pair:
    """One scale for each `gran_k` columns of a row. Packed scales are four exponents an int32."""
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 is set but use_ue8m0 is not; set both")
    data, scales = _cast(_matrix(x), (1, gran_k), use_ue8m0)
    return data, _packed(scales) if use_packed_ue8m0 else scales


@serving
def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Pair:
    """One scale for each `gran_k` x `gran_k` block."""
    return _cast(_matrix(x), (gran_k, gran_k), use_ue8m0)


@serving
def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> Pair:
    """One scale for each `gran_k` rows of a column."""
    data, scales = _cast(_matrix(x).T, (1, gran_k), use_ue8m0)
    return data.T.contiguous(), scales.T.contiguous()


@serving
def cast_back_from_fp8(
    x_fp8: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Tensor:
    """The float32 values that a result of `per_token_cast_to_fp8` stands for."""
    if require_tensor("x_fp8", x_fp8).ndim != 2:
        raise ValueError(f"x_fp8 has shape {list(x_fp8.shape)}; it must be a matrix")
    if gran_k < 1:
        raise ValueError(f"gran_k is {gran_k}; it must be positive")
    scales = unpack_ue8m0_from_int(sf) if use_packed_ue8m0 else sf
    rows, columns = x_fp8.shape
    blocks = ceil_div(columns, gran_k)
    if scales.ndim != 2 or scales.shape[0] != rows or scales.shape[1] < blocks:
        raise ValueError(
            f"sf has {list(scales.shape)} scales but x_fp8 has shape {[rows, columns]}, for which "
            f"1x{gran_k} blocks need {[rows, blocks]}; pass the gran_k that it was cast with"
        )
    # A part-filled block goes apart: in one loop with the others, inductor's CPU code skips it.
    whole = columns // gran_k
    values, scales = x_fp8.float(), scales.float()
    head = values[:, : whole * gran_k] * scales[:, :whole].repeat_interleave(gran_k, 1)
    if whole == blocks:
        return head
    return torch.cat([head, values[:, whole * gran_k :] * scales[:, whole:blocks]], 1)
