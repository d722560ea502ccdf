"""Dense, batched and grouped products. The library checks the arguments; this only allocates."""

from typing import TYPE_CHECKING, Any, TypeVar

from octile import _limits
from octile._calls import call as call_library
from octile._dispatch import dispatch
from octile._operands import (
    BLOCK,
    DEFAULT_AMAX_FLOOR,
    Operand,
    Quantized,
    check_out_dtype,
    new_output,
    require_tensor,
    split,
)
from octile._ops.gate import Gate, gate_arguments, quantized_output, wants_quantized
from octile._runtime.frameworks import DType, Tensor, element_count, on_host
from octile._runtime.native import library

HeadSplits = tuple[int, int, int]

if TYPE_CHECKING:
    import typing_extensions

    _Out = typing_extensions.TypeVar("_Out", bound=Tensor | Quantized, default=Tensor)
else:
    _Out = TypeVar("_Out")


def _flat_head_splits(call: str, head_splits: HeadSplits) -> HeadSplits:
    if len(head_splits) != 3 or not all(isinstance(part, int) for part in head_splits):
        raise ValueError(f"{call}: head_splits is {head_splits}; it must be (left, gap, right)")
    return head_splits


def output_shape(a: Tensor, b: Tensor, head_splits: HeadSplits | None = None) -> tuple[int, ...]:
    """Tolerates bad arguments, so that the library gets to explain them."""
    columns = b.shape[-2] if b.ndim >= 2 else 0
    if head_splits is not None:
        left, gap, right = head_splits
        columns += columns // max(left + right, 1) * max(gap, 0)
    return (*a.shape[:-1], columns)


def _plain_output(
    call: str, a: Tensor, b: Tensor, out: Any, dtype: Any, accumulate: bool, head_splits: Any
) -> Any:
    if wants_quantized(out, dtype):
        raise ValueError(f"{call}: a quantized output needs gate; use quantize afterwards")
    if out is None:
        return new_output(call, a, output_shape(a, b, head_splits), dtype, accumulate)
    if dtype is not None:
        check_out_dtype(call, out, dtype)
    return out


def _gated_output(
    call: str, a: Tensor, b: Tensor, out: Any, dtype: Any, accumulate: bool
) -> tuple[Any, Tensor, Tensor | None]:
    """The result, its data and its scales."""
    *leading, columns = output_shape(a, b)
    shape = (*leading, columns // 2)
    if wants_quantized(out, dtype):
        result = quantized_output(call, a, shape, out, dtype)
        return result, result.data, result.scales
    if out is None:
        out = new_output(call, a, shape, dtype, accumulate)
    elif dtype is not None:
        check_out_dtype(call, out, dtype)
    return out, out, None


def gemm(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    out: _Out | None = None,
    out_dtype: DType | type[_Out] | None = None,
    accumulate: bool = False,
    *,
    out_scale: float | Tensor | None = None,
    head_splits: HeadSplits | None = None,
    gate: Gate | None = None,
    amax_floor: float = DEFAULT_AMAX_FLOOR,
    power_of_two: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    pdl: bool = True,
) -> _Out:
    """Returns `(a @ b.T + bias) * out_scale`, summed in FP32 and rounded once.

    Args:
        a: e4m3 data `[..., M, K]` and their scales.
        b: e4m3 data `[N, K]`, or `[B, N, K]` for `a` `[B, M, K]`, and their scales.
        bias: `[N]`, or `[B, N]`.
        out: Where the result goes. Any strides will do.
        out_dtype: bfloat16 (the default), float16, float32, or float8_e4m3fn, which saturates.
            For CuPy and NumPy arrays the default is float32, and uint8 stands for e4m3.
        accumulate: Add the result to what `out` holds.
        out_scale: A number, or one float32 element on the device.
        head_splits: `(left, gap, right)`: leave `gap` columns of `out` untouched after the first
            `left` of every `left + right` columns of the result.
        gate: Apply this activation after the bias. `b` and `bias` then have `2 * N` rows, the
            gate's first. With `out_dtype=Quantized`, or a pair as `out`, the result is also
            quantized in 1x128 blocks, under `amax_floor` and `power_of_two`.
        num_sms: Occupy at most this many SMs.
        batch_invariant: Give a row the same bits whatever rows come with it.
        constant_weights: Promise that no kernel that may still be running writes `b`'s data.
        pdl: Start while the stream's previous kernel is finishing.
    """
    a_data, a_scales = split("gemm", "a", a)
    b_data, b_scales = split("gemm", "b", b)
    heads = (None,) if head_splits is None else _flat_head_splits("gemm", head_splits)
    rest = (bias, out_scale, accumulate, *heads, num_sms, batch_invariant, constant_weights, pdl)
    result: _Out
    try:
        if gate is None:
            result = _plain_output("gemm", a_data, b_data, out, out_dtype, accumulate, head_splits)
            dispatch("gemm", a_data, a_scales, b_data, b_scales, result, *rest)
        else:
            result, data, scales = _gated_output("gemm", a_data, b_data, out, out_dtype, accumulate)
            gating = (*gate_arguments("gemm", gate), scales, amax_floor, power_of_two)
            dispatch("gated_gemm", a_data, a_scales, b_data, b_scales, *gating, data, *rest)
    except _limits.ALLOCATION_ERRORS:
        _limits.check_product("gemm", a_data.shape, b_data.shape, gate is not None)
        raise
    return result


def grouped_gemm(
    a: Operand,
    b: Operand,
    bias: Tensor | None = None,
    out: _Out | None = None,
    out_dtype: DType | type[_Out] | None = None,
    accumulate: bool = False,
    *,
    offsets: Tensor | None = None,
    indices: Tensor | None = None,
    counts: Tensor | None = None,
    alignment: int | None = None,
    zero_padding: bool = False,
    expected_rows: int | None = None,
    check_routing: bool = False,
    out_scale: float | Tensor | None = None,
    head_splits: HeadSplits | None = None,
    gate: Gate | None = None,
    amax_floor: float = DEFAULT_AMAX_FLOOR,
    power_of_two: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    pdl: bool = True,
) -> _Out:
    """Multiplies each group of `a`'s rows by its expert in `b` `[G, N, K]`.

    Give exactly one of `offsets`, `indices` and `counts`, as int32 on the tensors' device. Rows of
    the result that belong to no group are not written. The other arguments are as in `gemm`.

    Args:
        offsets: `[G]` end rows in `a` `[M, K]`.
        indices: `[M]` expert ids for `a` `[M, K]`. Rows with a negative id are skipped.
        counts: `[G]` rows in use in `a` `[G, max_m, K]`.
        alignment: With offsets, each group starts at the previous end rounded up to a multiple of
            this (default 1). Otherwise it matters only to `zero_padding` (default 128).
        zero_padding: Write zeros from each group's end up to a multiple of `alignment`.
        expected_rows: The typical rows in a group. It changes only the speed.
        check_routing: Copy the routing to the host, which waits for the device, and raise on its
            first bad value. Without this, bad values are clamped or skipped. It cannot be compiled.
    """
    call = "grouped_gemm"
    a_data, a_scales = split(call, "a", a)
    b_data, b_scales = split(call, "b", b)
    given = [pair for pair in enumerate((offsets, indices, counts)) if pair[1] is not None]
    if len(given) != 1:
        raise ValueError(f"{call}: got {len(given)} of offsets, indices and counts; pass just one")
    [(kind, values)] = given
    if alignment is None:
        alignment = BLOCK if offsets is None else 1
    layout = (alignment, zero_padding, expected_rows)
    if check_routing and a_data.ndim >= 2 and b_data.ndim == 3:
        copy = on_host(require_tensor(call, "the routing", values))
        sizes = (b_data.shape[0], a_data.shape[-2])
        call_library(library.check_routing, copy, kind, copy, *layout, *sizes)

    heads = (None,) if head_splits is None else _flat_head_splits(call, head_splits)
    inputs = (a_data, a_scales, b_data, b_scales, kind, values, *layout)
    rest = (bias, out_scale, accumulate, *heads, num_sms, batch_invariant, constant_weights, pdl)
    result: _Out
    try:
        if gate is None:
            result = _plain_output(call, a_data, b_data, out, out_dtype, accumulate, head_splits)
            dispatch(call, *inputs, result, *rest)
        else:
            result, data, scales = _gated_output(call, a_data, b_data, out, out_dtype, accumulate)
            gating = (*gate_arguments(call, gate), scales, amax_floor, power_of_two)
            dispatch("gated_grouped_gemm", *inputs, *gating, data, *rest)
    except _limits.ALLOCATION_ERRORS:
        _limits.check_groups(call, "b", len(b_data) if b_data.ndim == 3 else 0)
        tile_rows = _limits.TILE_ROWS if indices is None else 1
        _limits.check_product(call, a_data.shape, b_data.shape, gate is not None, tile_rows)
        raise
    return result


def _wgrad_rows(data: Tensor, scales: Tensor | None) -> int:
    """Tolerates bad arguments, as `output_shape` does. Only the scales of flat data have rows."""
    shape: tuple[int, ...] = getattr(scales, "shape", ()) if data.ndim == 1 else data.shape
    return shape[-2] if len(shape) >= 2 else 0


def grouped_wgrad(
    a: Operand,
    b: Operand,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    accumulate: bool = False,
    *,
    offsets: Tensor,
    num_sms: int | None = None,
    pdl: bool = True,
) -> Tensor:
    """Returns `[G, M, N]`: for each group of K, `a[:, group] @ b[:, group].T`.

    `a` `[M, K]` and `b` `[N, K]` are laid out as `quantize_transposed(x, offsets=offsets)` returns
    them: each group starts on a multiple of 128 and is padded with zeros. `offsets` are the
    unpadded ends, as in `grouped_gemm`. An empty group gives zeros, or adds nothing.

    The data may instead be flat and unpadded: each group's `[M, k]` or `[N, k]` matrix in turn, for
    any k. The scales are then `[M, blocks]` and `[N, blocks]`, with `ceil(k / 128)` for each group.
    """
    call = "grouped_wgrad"
    a_data, a_scales = split(call, "a", a)
    b_data, b_scales = split(call, "b", b)
    if out is None:
        groups = element_count(require_tensor(call, "offsets", offsets))
        shape = (groups, _wgrad_rows(a_data, a_scales), _wgrad_rows(b_data, b_scales))
        try:
            out = new_output(call, a_data, shape, out_dtype, accumulate)
        except _limits.ALLOCATION_ERRORS:
            _limits.check_groups(call, "offsets", groups)
            _limits.check_extents(call, out=shape)
            _limits.check_tiles(call, *shape, _limits.TILE_ROWS)
            raise
    elif out_dtype is not None:
        check_out_dtype(call, out, out_dtype)
    dispatch(
        "grouped_wgrad", a_data, a_scales, b_data, b_scales, offsets, out, None, None, accumulate,
        None, num_sms, False, False, pdl,
    )  # fmt: skip
    return out
