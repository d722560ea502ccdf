"""A whole layer of experts, and the two steps around its products."""

from typing import NamedTuple

from octile import _limits
from octile._dispatch import dispatch
from octile._operands import (
    DEFAULT_AMAX_FLOOR,
    Operand,
    Quantized,
    check_out_dtype,
    require_tensor,
    split,
)
from octile._ops.gate import Gate, gate_arguments, quantized_output
from octile._runtime.frameworks import DType, Tensor, empty

_SWIGLU = Gate()


class RoutedTokens(NamedTuple):
    """Tokens sorted by expert, with a row for each of their choices."""

    tokens: Quantized
    """`[T * top_k, H]`. The rows after the last expert's are not written."""
    offsets: Tensor
    """int32 `[E]`: each expert's end row, for `grouped_gemm`."""
    rows: Tensor
    """int32 `[T, top_k]`: each choice's row, or -1 if it was dropped, for `moe_combine`."""


def _matrix_shape(call: str, name: str, tensor: Tensor, layout: str) -> tuple[int, int]:
    shape = require_tensor(call, name, tensor).shape
    if len(shape) != 2:
        raise ValueError(f"{call}: {name} has shape {list(shape)}; it must be {layout}")
    return shape[0], shape[1]


def _output(
    call: str, like: Tensor, shape: tuple[int, ...], out: Tensor | None, dtype: DType | None
) -> Tensor:
    """By default of `like`'s type, unless that is FP8."""
    if out is None:
        return empty(
            like, shape, "output", like.dtype if dtype is None and like.itemsize > 1 else dtype
        )
    if dtype is not None:
        check_out_dtype(call, out, dtype)
    return out


def moe(
    x: Operand,
    w_gate_up: Operand,
    w_down: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    gate: Gate = _SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    amax_floor: float = DEFAULT_AMAX_FLOOR,
    power_of_two: bool = False,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    pdl: bool = True,
) -> Tensor:
    """Returns, for each token, the weighted sum of its experts' gated MLPs.

    Args:
        x: `[T, H]` in bfloat16, float16 or float32, or already quantized.
        w_gate_up: e4m3 `[E, 2 * I, H]`, each expert's gate rows first, and their scales.
        w_down: e4m3 `[E, H, I]` and their scales.
        topk_ids: int32 or int64 `[T, top_k]`. An id that names no expert, such as -1, is dropped.
        topk_weights: `[T, top_k]` in bfloat16, float16 or float32.
        expert_map: int32 `[all experts]`: each id's index in the weights, or -1 if it is elsewhere.
        gate: The activation.
        gate_up_bias: `[E, 2 * I]`.
        down_bias: `[E, H]`.
        out: Where the result goes. It may be `x`.
        out_dtype: By default `x`'s, or bfloat16 for quantized tokens. Each expert's output is
            rounded to it, and so is their sum.
        amax_floor: As in `quantize`, for the tokens and the activations. So is `power_of_two`.

    The other arguments are as in `gemm`.
    """
    data, scales = split("moe", "x", x)
    try:
        out = _output("moe", data, data.shape, out, out_dtype)
    except _limits.ALLOCATION_ERRORS:
        _limits.check_extents("moe", x=data.shape)
        choices = require_tensor("moe", "topk_ids", topk_ids).shape
        _limits.check_choices("moe", "topk_ids", choices, data.shape[-1] if data.ndim else 0)
        raise
    dispatch(
        "moe", data, scales, *split("moe", "w_gate_up", w_gate_up), *split("moe", "w_down", w_down),
        topk_ids, topk_weights, out, *gate_arguments("moe", gate), gate_up_bias, down_bias,
        expert_map, amax_floor, power_of_two, num_sms, batch_invariant, constant_weights, pdl,
    )  # fmt: skip
    return out


def moe_route(
    x: Operand,
    topk_ids: Tensor,
    num_experts: int,
    *,
    expert_map: Tensor | None = None,
    amax_floor: float = DEFAULT_AMAX_FLOOR,
    power_of_two: bool = False,
    pdl: bool = True,
) -> RoutedTokens:
    """Quantizes each token once, and copies it to a row of every expert that it chose.

    An expert's rows are in the order of `topk_ids`. `num_experts` counts those on this device. The
    other arguments are as in `moe`.
    """
    call = "moe_route"
    data, scales = split(call, "x", x)
    _, hidden = _matrix_shape(call, "x", data, "[tokens, hidden]")
    tokens, top_k = _matrix_shape(call, "topk_ids", topk_ids, "[tokens, top_k]")
    if num_experts < 0:
        raise ValueError(f"{call}: num_experts is {num_experts}; it must not be negative")
    try:
        routed = RoutedTokens(
            quantized_output(call, data, (tokens * top_k, hidden), None, None),
            empty(data, (num_experts,), "routing"),
            empty(data, (tokens, top_k), "routing"),
        )
    except _limits.ALLOCATION_ERRORS:
        _limits.check_groups(call, "offsets", num_experts)
        _limits.check_extents(call, x=data.shape)
        _limits.check_choices(call, "topk_ids", topk_ids.shape, hidden)
        raise
    dispatch(
        call, data, scales, topk_ids, *routed.tokens, routed.offsets, routed.rows, expert_map,
        amax_floor, power_of_two, pdl,
    )  # fmt: skip
    return routed


def moe_combine(
    y: Tensor,
    rows: Tensor,
    topk_weights: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    pdl: bool = True,
) -> Tensor:
    """Returns `sum(topk_weights[t, j] * y[rows[t, j]] for j in range(top_k))` for each token `t`.

    The sum is in FP32, in that order, and is rounded once, by default to `y`'s type. `rows` is
    contiguous int32 `[T, top_k]`, and a choice whose row is outside `y` `[R, H]` is left out.
    """
    call = "moe_combine"
    _, hidden = _matrix_shape(call, "y", y, "[rows, hidden]")
    tokens, _ = _matrix_shape(call, "rows", rows, "[tokens, top_k]")
    try:
        out = _output(call, y, (tokens, hidden), out, out_dtype)
    except _limits.ALLOCATION_ERRORS:
        _limits.check_extents(call, y=y.shape)
        _limits.check_choices(call, "rows", rows.shape, hidden)
        raise
    dispatch(call, y, rows, topk_weights, out, pdl)
    return out
