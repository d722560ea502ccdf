"""A rank's routed experts, where SGLang would run its Triton kernel with no all-to-all."""

from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner.base import FusedOpPool
from sglang.srt.layers.moe.moe_runner.triton import fused_experts_none_to_triton
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.runtime_context import get_parallel

import octile
from octile._operands import BLOCK, Operand
from octile.integrations.sglang.formats import OTHER_FORMAT, is_quantized, is_weight


def _gate_of(config: Any) -> octile.Gate | None:
    """Follows the branches of SGLang's Triton experts."""
    kind, alpha = (config.activation, config.is_gated), config.gemm1_alpha
    limit, other_limit = config.gemm1_clamp_limit, config.swiglu_limit
    if kind == ("silu", True) and alpha is not None:
        fits = limit and not config.gate_up_interleaved and config.gemm1_beta in (None, 1.0)
        return octile.Gate(alpha, 1.0, limit) if fits else None
    # Without alpha, `gemm1_clamp_limit` caps the activated gate, which Octile cannot.
    if alpha is not None or limit is not None or config.gemm1_beta:
        return None
    if kind == ("silu", True):
        return octile.Gate(limit=other_limit)
    is_served = other_limit is None and kind in (("gelu_tanh", True), ("relu2", False))
    return octile.Gate(activation=config.activation) if is_served else None


def _config_refusal(config: Any) -> str | None:
    if not get_moe_runner_backend().is_auto():
        return "--moe-runner-backend is set"
    if config.no_combine or config.apply_router_weight_on_input:
        return "the model weighs or sums their results itself"
    return None if _gate_of(config) else f"activation {config.activation}"


def _width_refusal(w2: torch.Tensor) -> str | None:
    """SGLang loads few such experts, and has its own ways to cut their blocks."""
    return f"a width of {w2.shape[-1]} on each rank" if w2.shape[-1] % BLOCK else None


def refusal_of(layer: Any, method: Any) -> str | None:
    runner = getattr(method, "runner", None)
    if runner is None:
        return "another back end"
    if refusal := _config_refusal(runner.config):
        return refusal
    if runner.fused_func is not _run_experts:
        return "all-to-all"
    scales = getattr(layer, "w2_weight_scale_inv", getattr(layer, "w2_weight_scale", None))
    if not is_weight(layer.w2_weight, scales, method.weight_block_size):
        return OTHER_FORMAT
    return _width_refusal(layer.w2_weight)


def _has_octiles_format(weights: Any) -> bool:
    return bool(
        weights.use_fp8_w8a8
        and not weights.fuse_swiglu_interleaved
        and weights.a13_scale is None
        and weights.a2_scale is None
        and is_weight(weights.w13_weight, weights.w13_scale, weights.block_shape)
        and is_weight(
            weights.w2_weight, weights.w2_scale, weights.w2_block_shape or weights.block_shape
        )
        and not _width_refusal(weights.w2_weight)
    )


def _tokens_of(dispatched: Any) -> Operand | None:
    if dispatched.hidden_states_pre_quant is None:
        return dispatched.hidden_states  # type: ignore[no-any-return]
    count = dispatched.hidden_states.shape[0]  # the quantized rows may be padded
    data, scales = (part[:count] for part in dispatched.hidden_states_pre_quant)
    return (data, scales) if is_quantized(data, scales, 1) else None


def _run_experts(dispatched: Any, weights: Any, config: Any) -> Any:
    is_served = _has_octiles_format(weights) and not _config_refusal(config)
    gate, tokens = _gate_of(config), _tokens_of(dispatched) if is_served else None
    if gate is None or tokens is None:
        return fused_experts_none_to_triton(dispatched, weights, config)
    out = dispatched.hidden_states
    if not config.inplace:
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = torch.empty_like(out)
    choices, factor = dispatched.topk_output, config.routed_scaling_factor
    octile.moe(
        tokens,
        (weights.w13_weight, weights.w13_scale),
        (weights.w2_weight, weights.w2_scale),
        choices.topk_ids,  # already this rank's, and -1 for other ranks' experts
        choices.topk_weights if factor in (None, 1.0) else choices.topk_weights * factor,
        gate=gate,
        gate_up_bias=weights.b13,
        down_bias=weights.b2,
        out=out,
        batch_invariant=is_batch_invariant_mode_enabled(),
    )
    return StandardCombineInput(hidden_states=out)


def install() -> None:
    # `register_moe_runner_core` would not do: a runner prefers this function to any core. With LoRA
    # it uses neither.
    FusedOpPool._fused_funcs["none", "triton"] = _run_experts
