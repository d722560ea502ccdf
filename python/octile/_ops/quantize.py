"""Conversion to and from block-scaled e4m3."""

from collections.abc import Sequence

from octile._frameworks import DType, Tensor, empty, lesser
from octile._operands import BLOCK, Block, Operand, Pair, Quantized, ceil_div, data_of
from octile._runtime.operation import operation

__all__ = ["dequantize", "quantize", "quantize_transposed", "quantize_with_transpose"]

_TMA_ALIGNMENT = 16


def scales_shape(shape: Sequence[int], block: Block) -> list[int]:
    sizes = [*shape]
    sizes[-1] = ceil_div(sizes[-1], block[1])
    if block[0] != 1 and len(sizes) > 1:
        sizes[-2] = ceil_div(sizes[-2], block[0])
    return sizes


def new_quantized(like: Tensor, shape: Sequence[int], block: Block) -> Quantized:
    return Quantized(empty(like, shape, "fp8"), empty(like, scales_shape(shape, block), "scales"))


def new_transposed(
    like: Tensor, shape: Sequence[int], block: Block, offsets: Tensor | None
) -> Quantized:
    """For the transpose of a tensor of that shape."""
    *leading, rows, columns = shape
    if offsets is not None:
        # As `grouped_capacity` in C++. Only groups with rows are padded.
        rows = (rows + lesser(offsets.shape[0], rows) * (BLOCK - 1)) // BLOCK * BLOCK
    # Any number of tokens becomes K here, so rows are padded to spare the GEMM a repacking.
    pitch = ceil_div(rows, _TMA_ALIGNMENT) * _TMA_ALIGNMENT
    data = empty(like, (*leading, columns, pitch), "fp8")[..., :rows]
    *_, scale_rows, k_blocks = scales_shape(data.shape, block)
    if block[0] == BLOCK:
        return Quantized(data, empty(like, (*leading, scale_rows, k_blocks), "scales"))
    # With the scales of one K block side by side, they are written and read in whole lines.
    return Quantized(data, empty(like, (*leading, k_blocks, scale_rows), "scales").swapaxes(-1, -2))


@operation
def quantize(
    x: Tensor,
    block: Block = (1, BLOCK),
    *,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    counts: Tensor | None = None,
    out: Pair | None = None,
    pdl: bool = True,
) -> Quantized:
    """Quantizes `x` to e4m3, with `scale = max(amax, amax_floor) / 448` for each block.

    Args:
        x: `[..., rows, K]` in bfloat16, float16 or float32, in any strides.
        block: `(1, 128)` for activations, or `(128, 128)` for weights.
        amax_floor: The least amax. Whatever it is, a scale is at least 2^-126.
        power_of_two: Round each scale up to a power of two.
        counts: int32 `[G]`, for `x` `[G, max_m, K]`: later rows are not read. Their data and
            scales are zeros, or are left alone in a given `out`.
        out: The data and float32 scales to write to, in any strides.
        pdl: Start while the stream's previous kernel is finishing, and let the next do the same.
    """
    return new_quantized(x, x.shape, block)


@operation
def quantize_transposed(
    x: Tensor,
    block: Block = (1, BLOCK),
    *,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    offsets: Tensor | None = None,
    gather: Tensor | None = None,
    out: Pair | None = None,
    pdl: bool = True,
) -> Quantized:
    """Quantizes the transpose of `x` `[rows, K]` or `[G, rows, K]`, for a weight gradient.

    With `offsets`, int32 `[G]` end rows, each group starts a new block and is padded with zeros, as
    `grouped_wgrad` expects. The result is then wide enough for any offsets. Its columns past the
    last group are zeros, or are left alone in a given `out`.

    With `gather`, int32 `[rows]`, it is the transpose of `x[gather]`, in which an index outside `x`
    gives zeros. `offsets` then count those rows.
    """
    shape = x.shape if gather is None else (gather.shape[0], x.shape[1])
    return new_transposed(x, shape, block, offsets)


@operation
def quantize_with_transpose(
    x: Tensor,
    block: Block = (1, BLOCK),
    *,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    offsets: Tensor | None = None,
    out: tuple[Pair, Pair] | None = None,
    pdl: bool = True,
) -> tuple[Quantized, Quantized]:
    """Returns `quantize(x)` and `quantize_transposed(x)`, from one read of `x`.

    With `offsets`, the first result's rows past the last group are zeros, or are left alone in a
    given `out`.
    """
    return new_quantized(x, x.shape, block), new_transposed(x, x.shape, block, offsets)


@operation
def dequantize(
    x: Operand,
    *,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    pdl: bool = True,
) -> Tensor:
    """Returns `data * scales` as bfloat16 (torch's default), float16 or float32 (CuPy's)."""
    data = data_of(x)
    return empty(data, data.shape, "output", out_dtype)
