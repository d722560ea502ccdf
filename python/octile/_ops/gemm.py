"""Dense, batched and grouped products."""

from typing import Any

from octile._frameworks import DType, Tensor, empty
from octile._operands import BLOCK, Gate, HeadSplits, Operand, Out, OutScale, Quantized, data_of
from octile._ops.quantize import new_quantized
from octile._runtime.native import activation_parts
from octile._runtime.operation import operation

__all__ = ["gemm", "grouped_gemm", "grouped_wgrad"]

_PARTS = activation_parts()


def activated_columns(columns: int, gate: Gate) -> int:
    return columns // _PARTS.get(gate.activation, 1)


def refuse_accumulating(call: str, accumulate: bool) -> None:
    if accumulate:
        raise ValueError(f"{call}: accumulate is set but there is no out to add to; pass out")


def new_product(
    a: Operand,
    b: Operand,
    dtype: Any,
    head_splits: HeadSplits | None = None,
    gate: Gate | None = None,
    gather: Tensor | None = None,
) -> Any:
    tokens = data_of(a)
    leading = tokens.shape[:-1] if gather is None else gather.shape
    columns = data_of(b).shape[-2]
    if gate is not None:
        columns = activated_columns(columns, gate)
    if dtype is Quantized:
        return new_quantized(tokens, (*leading, columns), (1, BLOCK))
    if head_splits is None:
        return empty(tokens, (*leading, columns), "output", dtype)
    left, gap, right = head_splits
    width = columns + columns // max(left + right, 1) * max(gap, 0)
    out = empty(tokens, (*leading, width), "output", dtype)
    out[...] = 0  # for the gaps
    return out


@operation
def gemm(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    out: Out | None = None,
    out_dtype: DType | type[Out] | None = None,
    accumulate: bool = False,
    *,
    residual: Tensor | None = None,
    out_scale: OutScale = None,
    head_splits: HeadSplits | None = None,
    gate: Gate | None = None,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    pdl: bool = True,
) -> Out:
    """Returns `(a @ b.T + bias) * out_scale + residual`, summed in FP32 and rounded once.

    Args:
        a: e4m3 data `[..., M, K]` and their scales. Or a bfloat16, float16 or float32 tensor,
            which gives the same bits as `quantize(a)` would, under `amax_floor` and `power_of_two`.
        b: e4m3 data `[N, K]`, or `[B, N, K]` for `a` `[B, M, K]`, and their scales.
        bias: `[N]`, or `[B, N]`.
        out: Where the result goes. Any strides will do.
        out_dtype: bfloat16 (the default), float16, float32, or float8_e4m3fn, which saturates.
            For CuPy and NumPy arrays the default is float32, and uint8 stands for e4m3.
        accumulate: Add the result to what `out` holds.
        residual: bfloat16, float16 or float32, in the result's shape. It may be `out` itself. It
            does not go with `accumulate`, `head_splits` or a quantized result.
        out_scale: A number, or one float32 element on the device.
        head_splits: `(left, gap, right)`: skip `gap` columns after the first `left` of every
            `left + right`. They are zeros, or are left alone in a given `out`.
        gate: Apply this activation after the bias. `b` and `bias` then have `2 * N` rows, the
            gate's first. With `out_dtype=Quantized`, or a pair as `out`, the result is also
            quantized in 1x128 blocks, under `amax_floor` and `power_of_two`.
        num_sms: Occupy at most this many SMs.
        batch_invariant: Give a row the same bits whatever rows come with it.
        constant_weights: Promise that no kernel that may still be running writes `b`'s data.
        pdl: Start while the stream's previous kernel is finishing, and let the next do the same.
    """
    refuse_accumulating("gemm", accumulate)
    result: Out = new_product(a, b, out_dtype, head_splits, gate)
    return result


@operation
def grouped_gemm(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    out: Out | None = None,
    out_dtype: DType | type[Out] | None = None,
    accumulate: bool = False,
    *,
    offsets: Tensor | None = None,
    indices: Tensor | None = None,
    counts: Tensor | None = None,
    gather: Tensor | None = None,
    alignment: int | None = None,
    zero_padding: bool = False,
    expected_rows: int | None = None,
    check_routing: bool = False,
    out_scale: OutScale = None,
    head_splits: HeadSplits | None = None,
    gate: Gate | None = None,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    pdl: bool = True,
) -> Out:
    """Multiplies each group of `a`'s rows by its expert in `b` `[G, N, K]`.

    Give exactly one of `offsets`, `indices` and `counts`, as int32 on the tensors' device. Rows of
    the result that belong to no group are zeros, or are left alone in a given `out`. The other
    arguments are as in `gemm`.

    Args:
        offsets: `[G]` end rows in `a` `[M, K]`.
        indices: `[M]` expert ids for `a` `[M, K]`. Rows with a negative id are skipped.
        counts: `[G]` rows in use in `a` `[G, max_m, K]`.
        gather: `[M]`, with offsets or indices. Row `r` is then row `gather[r]` of `a` `[T, K]`, or
            zeros if there is no such row. No copy is made.
        alignment: With offsets, each group starts at the previous end rounded up to a multiple of
            this (default 1). Otherwise it matters only to `zero_padding` (default 128).
        zero_padding: Write zeros from each group's end up to a multiple of `alignment`.
        expected_rows: The typical rows in a group. It changes only the speed.
        check_routing: Copy the routing to the host, which waits for the device, and raise on its
            first bad value. Without this, bad values are clamped or skipped.
    """
    refuse_accumulating("grouped_gemm", accumulate)
    result: Out = new_product(a, b, out_dtype, head_splits, gate, gather)
    return result


def _wgrad_rows(operand: Any) -> int:
    """Of flat data, only the scales have rows."""
    data = data_of(operand)
    rows: int = (operand[1] if data.ndim == 1 else data).shape[0]
    return rows


@operation
def grouped_wgrad(
    a: Operand,
    b: Operand,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    accumulate: bool = False,
    *,
    offsets: Tensor,
    check_routing: bool = False,
    num_sms: int | None = None,
    pdl: bool = True,
) -> Tensor:
    """Returns `[G, M, N]`: for each group of K, `a[:, group] @ b[:, group].T`.

    `a` `[M, K]` and `b` `[N, K]` are laid out as `quantize_transposed(x, offsets=offsets)` returns
    them: each group starts on a multiple of 128 and is padded with zeros. `offsets` are the
    unpadded ends, as in `grouped_gemm`. An empty group gives zeros, or adds nothing.
    `check_routing` also raises if the padded groups do not fit in K.

    The data may instead be flat and unpadded: each group's `[M, k]` or `[N, k]` matrix in turn, for
    any k. The scales are then `[M, blocks]` and `[N, blocks]`, with `ceil(k / 128)` for each group.
    """
    refuse_accumulating("grouped_wgrad", accumulate)
    return empty(
        data_of(a), (offsets.shape[0], _wgrad_rows(a), _wgrad_rows(b)), "output", out_dtype
    )
