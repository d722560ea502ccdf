"""A whole layer of experts, the steps around its products, and its router's choices."""

from octile._frameworks import DType, Tensor, empty
from octile._operands import (
    BLOCK,
    SWIGLU,
    Choices,
    Gate,
    Operand,
    RoutedTokens,
    SortedChoices,
    data_of,
)
from octile._ops.quantize import new_quantized
from octile._runtime.operation import operation

__all__ = ["moe", "moe_choose", "moe_combine", "moe_route", "moe_sort"]


def _new_sums(like: Tensor, shape: tuple[int, ...], dtype: DType | None) -> Tensor:
    """By default of `like`'s type, unless that is FP8."""
    keeps_type = dtype is None and like.itemsize > 1
    return empty(like, shape, "output", like.dtype if keeps_type else dtype)


@operation
def moe_choose(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: str = "top2_sum",
    renormalize: bool = False,
    scale: float = 1.0,
    shared_experts: int = 0,
    shared_weight: float | Tensor | None = None,
    out: Choices | None = None,
    pdl: bool = True,
) -> Choices:
    """Returns each token's `top_k` best experts, the best first, and their float32 weights.

    Of equal experts or groups the first wins, and a NaN beats every number. The CPU and the GPU
    give the same results.

    Args:
        logits: `[T, E]` in bfloat16, float16 or float32, for up to 2048 experts.
        scoring: "softmax" or "sigmoid". An expert's weight starts as its score.
        bias: `[E]`, added to the scores to rank them. It is no part of the weights.
        groups: The experts form this many equal runs, at most 32.
        top_groups: A token chooses within this many of its best groups.
        group_score: What ranks a group: "top2_sum" of its experts, or their "max".
        renormalize: Divide the chosen scores by their sum.
        scale: Multiplies the weights last, apart from those of shared experts.
        shared_experts: Give every token this many more choices: the ids `E`, `E + 1` and so on.
        shared_weight: Their weight: a number, by default 1, or `[T, 1]` or `[T, shared_experts]`.
        out: int32 ids, and weights in bfloat16, float16 or float32.
    """
    shape = logits.shape[0], top_k + shared_experts
    return Choices(empty(logits, shape, "routing"), empty(logits, shape, "scales"))


@operation
def moe(
    x: Operand,
    w_gate_up: Operand,
    w_down: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    gate: Gate = SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    check_routing: bool = False,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    amax_floor: float = 0.0,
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
        residual: `[T, H]` in bfloat16, float16 or float32, added before the result is rounded.
        check_routing: Copy `topk_ids` and `expert_map` to the host, which waits for the device, and
            raise on the first value that names no expert, apart from -1.
        out: Where the result goes. It may be `x`, `residual` or both.
        out_dtype: By default `x`'s, or bfloat16 for quantized tokens. Each expert's output is
            first rounded to bfloat16, unless this is float32.
        amax_floor: As in `quantize`, for the tokens and the activations. So is `power_of_two`.

    The other arguments are as in `gemm`.
    """
    tokens = data_of(x)
    return _new_sums(tokens, tokens.shape, out_dtype)


@operation
def moe_route(
    x: Operand,
    topk_ids: Tensor,
    num_experts: int,
    *,
    expert_map: Tensor | None = None,
    check_routing: bool = False,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    out: RoutedTokens | None = None,
    pdl: bool = True,
) -> RoutedTokens:
    """Quantizes each token once, and copies it to a row of every expert that it chose.

    An expert's rows are in the order of `topk_ids`. `num_experts` counts those on this device. The
    rows after the last expert's are zeros, or are left alone in a given `out`. The other arguments
    are as in `moe`.
    """
    data = data_of(x)
    tokens, top_k = topk_ids.shape
    return RoutedTokens(
        new_quantized(data, (tokens * top_k, data.shape[1]), (1, BLOCK)),
        empty(data, (num_experts,), "routing"),
        empty(data, (tokens, top_k), "routing"),
    )


@operation
def moe_sort(
    topk_ids: Tensor,
    num_experts: int,
    *,
    expert_map: Tensor | None = None,
    check_routing: bool = False,
    out: SortedChoices | None = None,
    pdl: bool = True,
) -> SortedChoices:
    """`moe_route` without the copies: pass its `tokens` to `grouped_gemm` as `gather`."""
    tokens, top_k = topk_ids.shape
    shapes = (num_experts,), (tokens, top_k), (tokens * top_k,)
    return SortedChoices(*[empty(topk_ids, shape, "routing") for shape in shapes])


@operation
def moe_combine(
    y: Tensor,
    rows: Tensor,
    topk_weights: Tensor,
    *,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    pdl: bool = True,
) -> Tensor:
    """Returns `sum(topk_weights[t, j] * y[rows[t, j]] for j in range(top_k))` for each token `t`.

    The sum is in FP32, in that order, and is rounded once, by default to `y`'s type. `rows` is
    contiguous int32 `[T, top_k]`, and a choice whose row is outside `y` `[R, H]` is left out.
    `residual` `[T, H]` is added last, before the rounding. It may be `out` itself.
    """
    return _new_sums(y, (rows.shape[0], y.shape[1]), out_dtype)
