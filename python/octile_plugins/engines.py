"""The engines, and what each must have for its plugin to fit. fit.py has the notation."""

from typing import NamedTuple


class Engine(NamedTuple):
    name: str
    package: str
    tested_version: str
    entry_point_group: str
    allow_list: str
    """The engine's own variable, which names the plugins that it may load."""
    empty_list_allows_none: bool
    loader_module: str
    loader_class: str
    """Its `load_model` builds the layers."""
    hooks: tuple[str, ...]

    @property
    def loader_hook(self) -> str:
        return f"{self.loader_module}:{self.loader_class}.load_model"


def _under(prefix: str, *names: str) -> list[str]:
    return [prefix + name for name in names]


_VLLM_LINEAR = "vllm.model_executor.kernels.linear"
_VLLM_LAYERS = "vllm.model_executor.layers"
_VLLM_LOADERS = "vllm.model_executor.model_loader"

VLLM = Engine(
    name="vLLM",
    package="vllm",
    tested_version="0.36.0",
    entry_point_group="vllm.general_plugins",
    allow_list="VLLM_PLUGINS",
    empty_list_allows_none=True,
    loader_module="vllm.v1.worker.gpu_worker",
    loader_class="Worker",
    hooks=(
        *_under("vllm.envs:", "environment_variables", "compile_factors()", "is_set(name)"),
        *_under(
            f"{_VLLM_LINEAR}:",
            "_POSSIBLE_FP8_BLOCK_KERNELS",
            "choose_scaled_mm_linear_kernel(config, possible_kernels, compute_capability, "
            "force_kernel, quantization, activation_quant_key)",
        ),
        *_under(
            f"{_VLLM_LINEAR}.fp8.block_base:",
            "FP8BlockParams.block_scale",
            "Fp8BlockLinearKernel.can_implement(config)",
            "Fp8BlockLinearKernel.process_weights_after_loading(layer)",
            "Fp8BlockLinearKernel.apply_weights(layer, x, bias)",
            "Fp8BlockLinearKernel.apply_block_scaled_mm(A, B, As, Bs)",
        ),
        f"{_VLLM_LINEAR}.fp8.base:Fp8LinearLayerConfig.activation_scale_ue8m0",
        f"{_VLLM_LAYERS}.fusion.quant_activation:QuantizedActivation.flatten()",
        *_under(
            f"{_VLLM_LAYERS}.fusion.fused_act_quant:",
            "_FUSED_ACT_QUANT",
            "_FUSED_ACT_QUANT_SUPPORT",
            "maybe_fused_act_quant(act_fn, x, linear)",
        ),
        *_under(
            f"{_VLLM_LAYERS}.fused_moe.modular_kernel:",
            "FusedMoEExperts.expects_unquantized_inputs",
            "FusedMoEExperts.post_gemm2_hook",
            "FusedMoEExperts.is_supported_config(moe_config, weight_key, activation_key, "
            "activation_format)",
            "FusedMoEExpertsModular.workspace_shapes(M, N, K, topk, global_num_experts, "
            "local_num_experts, expert_tokens_meta, activation)",
            "FusedMoEExpertsModular.apply(output, hidden_states, w1, w2, topk_weights, topk_ids, "
            "activation, global_num_experts, expert_map, a1q_scale, a2_scale, workspace13, "
            "workspace2, expert_tokens_meta, apply_router_weight_on_input)",
        ),
        *_under(
            f"{_VLLM_LAYERS}.fused_moe.config:",
            *_under("FusedMoEConfig.", "swiglu_alpha", "swiglu_beta", "swiglu_limit"),
            *_under("FusedMoEConfig.", "qat_activation_key", "tp_shard_with_padding"),
            *_under("FusedMoEParallelConfig.use_", "all2all_kernels", "passthrough_all2all"),
            *_under("FusedMoEParallelConfig.use_", "ag_rs_all2all_kernels", "deepep_ht_kernels"),
        ),
        *_under(
            f"{_VLLM_LAYERS}.fused_moe.oracle.base:MoEKernelOracle.",
            "select_oot_backend()",
            "maybe_skip_for_requantization_source()",
        ),
        *_under(
            f"{_VLLM_LAYERS}.fused_moe.oracle.fp8:",
            "Fp8MoeBackend.OOT",
            "Fp8MoEKernelOracle",
            "pad_tp_shard_to_weight_blocks(config, weight_block_size)",
            "refine_fp8_moe_block_shape(config, weight_block_size)",
            "resolve_fp8_moe_weight_block_shape(config, weight_block_size, activation_key, "
            "is_checkpoint_fp8_serialized)",
            "convert_to_fp8_moe_kernel_format(experts_cls, layer, w13, w2, w13_scale, w2_scale, "
            "w13_input_scale, w2_input_scale)",
        ),
        f"{_VLLM_LAYERS}.quantization.fp8:resolve_fp8_moe_weight_block_shape",
        f"{_VLLM_LAYERS}.fused_moe.routed_experts:RoutedExperts.weight_loader",
        "vllm.model_executor.utils:is_sparse_patch_load()",
        *_under(
            f"{_VLLM_LOADERS}.",
            "sharded_state_loader:ShardedStateLoader.save_model(model, path, pattern, max_size)",
            "tensorizer_loader:TensorizerLoader.save_model(model, tensorizer_config, model_config)",
            "reload.inplace:get_parameter_for_reload(model, name)",
            "reload.layerwise:finalize_layerwise_processing(model, model_config)",
            "reload.lifecycle:begin_direct_reload",
        ),
        *_under(
            "vllm.compilation.passes.pass_manager:PostGradPassManager.",
            "configure(config)",
            "add(pass_)",
        ),
        *_under("vllm.config.compilation:PassConfig.", "fuse_norm_quant", "fuse_act_quant"),
        *_under(
            "vllm.ir.ops.layernorm:",
            "rms_norm(x, weight, epsilon, variance_size)",
            "fused_add_rms_norm(x, x_residual, weight, epsilon, variance_size)",
        ),
    ),
)

_SGLANG_MOE = "sglang.srt.layers.moe"
_SGLANG_LINEAR = "input, weight, block_size, weight_scale, input_scale, bias, act_scale_ue8m0"

SGLANG = Engine(
    name="SGLang",
    package="sglang",
    tested_version="1.0.1",
    entry_point_group="sglang.srt.plugins",
    allow_list="SGLANG_PLUGINS",
    empty_list_allows_none=False,
    loader_module="sglang.srt.model_executor.model_runner",
    loader_class="ModelRunner",
    hooks=(
        *_under(
            "sglang.srt.plugins.hook_registry:HookRegistry.",
            "register(target, hook, hook_type, source)",
            "apply_hooks()",
        ),
        *_under(
            "sglang.srt.layers.quantization.fp8_utils:",
            "get_fp8_gemm_runner_backend()",
            f"deepgemm_w8a8_block_fp8_linear_with_fallback({_SGLANG_LINEAR}, weight_bf16, output)",
            f"triton_w8a8_block_fp8_linear({_SGLANG_LINEAR}, weight_bf16)",
        ),
        "sglang.srt.batch_invariant_ops.batch_invariant_ops:is_batch_invariant_mode_enabled()",
        f"{_SGLANG_MOE}.utils:get_moe_runner_backend()",
        f"{_SGLANG_MOE}.token_dispatcher.standard:StandardDispatchOutput.hidden_states_pre_quant",
        f"{_SGLANG_MOE}.moe_runner.base:FusedOpPool._fused_funcs",
        *_under(
            f"{_SGLANG_MOE}.moe_runner.base:MoeRunnerConfig.",
            *("activation", "is_gated", "gate_up_interleaved", "swiglu_limit"),
            *("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "routed_scaling_factor"),
            *("apply_router_weight_on_input", "inplace", "no_combine"),
        ),
        *_under(
            f"{_SGLANG_MOE}.moe_runner.triton:",
            "fused_experts_none_to_triton(dispatch_output, quant_info, runner_config)",
            *_under("TritonMoeQuantInfo.", "w13_weight", "w13_scale", "b13", "a13_scale"),
            *_under("TritonMoeQuantInfo.", "w2_weight", "w2_scale", "b2", "a2_scale"),
            *_under("TritonMoeQuantInfo.", "use_fp8_w8a8", "block_shape", "w2_block_shape"),
            "TritonMoeQuantInfo.fuse_swiglu_interleaved",
        ),
    ),
)

ENGINES = (VLLM, SGLANG)
