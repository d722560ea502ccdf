"""Conversion to and from block-scaled e4m3."""

from collections.abc import Sequence

from octile import _limits
from octile._dispatch import dispatch
from octile._operands import (
    BLOCK,
    DEFAULT_AMAX_FLOOR,
    Operand,
    Quantized,
    ceil_div,
    check_out_dtype,
    new_output,
    require_tensor,
    split,
)
from octile._runtime.frameworks import DType, Tensor, element_count, empty

Block = tuple[int, int]

_TMA_ALIGNMENT = 16


def scales_shape(call: str, shape: Sequence[int], block: Block) -> list[int]:
    if not isinstance(block, (tuple, list)) or tuple(block) not in ((1, BLOCK), (BLOCK, BLOCK)):
        raise ValueError(f"{call}: block is {block}; it must be (1, 128) or (128, 128)")
    sizes = list(shape)
    for axis in range(-min(len(sizes), 2), 0):
        sizes[axis] = ceil_div(sizes[axis], block[axis])
    return sizes


def _new_quantized(call: str, x: Tensor, block: Block) -> Quantized:
    shape = scales_shape(call, x.shape, block)
    try:
        return Quantized(empty(x, x.shape, "fp8"), empty(x, shape, "scales"))
    except _limits.ALLOCATION_ERRORS:
        _limits.check_extents(call, x=x.shape)
        raise


def _new_transposed(call: str, x: Tensor, block: Block, offsets: Tensor | None) -> Quantized:
    if x.ndim < 2:
        raise ValueError(f"{call}: x has shape {list(x.shape)}; it must be [rows, K]")
    *leading, rows, columns = x.shape
    groups = 0
    if offsets is not None:
        groups = element_count(require_tensor(call, "offsets", offsets))
        rows = (rows + groups * (BLOCK - 1)) // BLOCK * BLOCK
    # Any number of tokens becomes K here, so rows are padded to spare the GEMM a repacking.
    pitch = ceil_div(rows, _TMA_ALIGNMENT) * _TMA_ALIGNMENT
    try:
        data = empty(x, (*leading, columns, pitch), "fp8")[..., :rows]
    except _limits.ALLOCATION_ERRORS:
        _limits.check_groups(call, "offsets", groups)
        _limits.check_extents(call, x=x.shape, transposed=(*leading, columns, rows))
        raise
    *_, scale_rows, k_blocks = scales_shape(call, data.shape, block)
    if block[0] == BLOCK:
        return Quantized(data, empty(x, (*leading, scale_rows, k_blocks), "scales"))
    # With the scales of one K block side by side, they are written and read in whole lines.
    return Quantized(data, empty(x, (*leading, k_blocks, scale_rows), "scales").swapaxes(-1, -2))


def quantize(
    x: Tensor,
    block: Block = (1, BLOCK),
    *,
    amax_floor: float = DEFAULT_AMAX_FLOOR,
    power_of_two: bool = False,
    counts: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    pdl: bool = True,
) -> Quantized:
    """Quantizes `x` to e4m3, with `scale = max(amax, amax_floor) / 448` for each block.

    Args:
        x: `[..., rows, K]` in bfloat16, float16 or float32, in any strides.
        block: `(1, 128)` for activations, or `(128, 128)` for weights.
        amax_floor: Keeps the scale of a block of zeros away from zero.
        power_of_two: Round each scale up to a power of two.
        counts: int32 `[G]`, for `x` `[G, max_m, K]`: later rows are neither read nor written.
        out: The data and float32 scales to write to, in any strides.
        pdl: Start while the stream's previous kernel is finishing.
    """
    require_tensor("quantize", "x", x)
    if out is None:
        result = _new_quantized("quantize", x, block)
    else:
        data, scales = split("quantize", "out", out)
        result = Quantized(data, require_tensor("quantize", "out's scales", scales))
        expected = scales_shape("quantize", x.shape, block)
        if list(result.scales.shape) != expected:
            raise ValueError(
                f"quantize: out's scales has shape {list(result.scales.shape)}; "
                f"with block {block} it must be {expected}"
            )
    dispatch("quantize", x, *result, amax_floor, power_of_two, counts, None, pdl)
    return result


def quantize_transposed(
    x: Tensor,
    block: Block = (1, BLOCK),
    *,
    amax_floor: float = DEFAULT_AMAX_FLOOR,
    power_of_two: bool = False,
    offsets: Tensor | None = None,
    pdl: bool = True,
) -> Quantized:
    """Quantizes the transpose of `x` `[rows, K]` or `[G, rows, K]`, for a weight gradient.

    With `offsets`, int32 `[G]` end rows, each group starts a new block and is padded with zeros, as
    `grouped_wgrad` expects. The result is then wide enough for any offsets, and its columns past
    the last group are not written.
    """
    call = "quantize_transposed"
    transposed = _new_transposed(call, require_tensor(call, "x", x), block, offsets)
    dispatch(call, x, *transposed, amax_floor, power_of_two, None, offsets, pdl)
    return transposed


def quantize_with_transpose(
    x: Tensor,
    block: Block = (1, BLOCK),
    *,
    amax_floor: float = DEFAULT_AMAX_FLOOR,
    power_of_two: bool = False,
    offsets: Tensor | None = None,
    pdl: bool = True,
) -> tuple[Quantized, Quantized]:
    """Returns `quantize(x)` and `quantize_transposed(x)`, from one read of `x`.

    With `offsets`, rows past the last group are not written to the first result.
    """
    call = "quantize_with_transpose"
    transposed = _new_transposed(call, require_tensor(call, "x", x), block, offsets)
    direct = _new_quantized(call, x, block)
    dispatch(call, x, *transposed, *direct, amax_floor, power_of_two, None, offsets, pdl)
    return direct, transposed


def dequantize(
    x: Operand,
    *,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    pdl: bool = True,
) -> Tensor:
    """Returns `data * scales` as bfloat16 (torch's default), float16 or float32 (CuPy's)."""
    data, scales = split("dequantize", "x", x)
    if out is None:
        try:
            out = new_output("dequantize", data, data.shape, out_dtype, accumulate=False)
        except _limits.ALLOCATION_ERRORS:
            _limits.check_extents("dequantize", x=data.shape)
            raise
    elif out_dtype is not None:
        check_out_dtype("dequantize", out, out_dtype)
    dispatch("dequantize", data, scales, out, pdl)
    return out
