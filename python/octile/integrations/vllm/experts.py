"""A rank's routed experts. The router, shared experts and communication stay vLLM's."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

import octile
from octile.integrations._device import device_refusal
from octile.integrations.vllm.settings import wants_powers_of_two
from octile.integrations.vllm.shards import regroup_scales, regroup_units

_ACTIVATIONS = {
    MoEActivation.SILU: "silu",
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: "silu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.RELU2_NO_MUL: "relu2",
}


def gate_of(activation: Any, alpha: Any, beta: Any, limit: float | None) -> octile.Gate | None:
    """None also for settings that vLLM's own kernels would ignore, or disagree on."""
    alpha, beta = 1.0 if alpha is None else alpha, beta or 0.0
    name = _ACTIVATIONS.get(activation)
    if (alpha, beta) != (1.0, 0.0) and activation != MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        return None
    if name is None or (limit is not None and (name != "silu" or limit <= 0)):
        return None
    return octile.Gate(alpha, beta, limit, name, quantized_apart=True)


class OctileExperts(FusedMoEExpertsModular):  # type: ignore[misc]
    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self._power_of_two = wants_powers_of_two()
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return device_refusal() is None

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return bool(weight_key == kFp8Static128BlockSym and activation_key == kFp8Dynamic128Sym)

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        parallel = moe_parallel_config
        sends_rows = parallel.use_ag_rs_all2all_kernels or parallel.use_deepep_ht_kernels
        is_local = not (parallel.use_all2all_kernels or parallel.use_passthrough_all2all)
        return bool(sends_rows or is_local)

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_expert_bias() -> bool:
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        """`moe` quantizes as it routes. But tokens that cross between GPUs are best sent as FP8."""
        return not self.moe_config.moe_parallel_config.use_all2all_kernels

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: Any,
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)  # `moe` takes its scratch memory from torch

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        settings = self.activation_config
        gate = gate_of(activation, settings.alpha, settings.beta, settings.clamp_limit)
        if gate is None or self.post_gemm2_hook is not None:
            raise RuntimeError(
                "this model changed its experts' activation or output after Octile was chosen for "
                "them; pass --moe-backend triton"
            )
        octile.moe(
            hidden_states if a1q_scale is None else (hidden_states, a1q_scale),
            (w1, self.w1_scale),
            (w2, self.w2_scale),
            topk_ids,
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            expert_map=expert_map,
            gate=gate,
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            out=output,
            power_of_two=self._power_of_two,
            batch_invariant=self._batch_invariant,
        )


class OctileRegroupedExperts(OctileExperts):
    """For a shard that vLLM loaded in blocks smaller than the checkpoint's."""

    @staticmethod
    def prepare_fp8_weights(
        layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *unused: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        config = layer.moe_config
        rank, runs = config.tp_rank, 2 if config.is_act_and_mul else 1
        if config.has_bias:
            layer.w13_bias.data.copy_(regroup_units(layer.w13_bias.data, rank, 1, runs))
        return (
            regroup_units(w13.data, rank, 1, runs),
            regroup_units(w2.data, rank, 2, 1),
            regroup_scales(w13_scale.data, rank, 1, runs),
            regroup_scales(w2_scale.data, rank, 2, 1),
        )
