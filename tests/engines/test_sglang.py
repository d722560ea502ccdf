"""SGLang's linear and expert layers, with the plugin."""

import contextlib
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch

import checkpoints
import octile
import oracle
import stand_in_gpu
from checkpoints import EXPERT_ERROR, ROUNDING_ERROR, Experts, matrix, same_bits, tokens
from octile import Gate
from stand_in_gpu import DEVICE
from support import assert_near

stand_in_gpu.install_for_sglang()

from sglang.srt import plugins, runtime_context
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.layers import deep_gemm_wrapper, linear
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.token_dispatcher import StandardDispatcher
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.loader import ShardedStateLoader

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def load_model(runner):
    """The real one needs a whole server around it."""
    with torch.device(DEVICE):
        runner.model = runner.build()
    runner.model.quant_method.process_weights_after_loading(runner.model)


ModelRunner.load_model = load_model
plugins.load_plugins()


@contextlib.contextmanager
def server(rank=0, size=1, splits_experts=False, **flags):
    """The group sends nothing, so a layer returns its own rank's share of a sum."""
    group = SimpleNamespace(world_size=size, rank_in_group=rank, all_reduce=lambda tensor: tensor)
    split, whole = ("moe_ep", "moe_tp") if splits_experts else ("moe_tp", "moe_ep")
    place = {f"{name}_rank": rank for name in ("tp", "attn_tp", split)} | {f"{whole}_rank": 0}
    place |= {f"{name}_size": size for name in ("tp", "attn_tp", split)} | {f"{whole}_size": 1}
    place |= {"pp_rank": 0}
    with (
        runtime_context.get_context().override_server_args(**flags),
        runtime_context.get_parallel().override(tp_group=group, **place),
    ):
        fp8_utils.initialize_fp8_gemm_config()
        initialize_moe_config()
        yield


def load(build):
    """Returns the layer, and Octile's lines in the log."""
    runner, logger = object.__new__(ModelRunner), logging.getLogger("sglang.octile")
    runner.build = build
    with mock.patch.object(logger, "info") as info:
        runner.load_model()
    return runner.model, [call.args[1] for call in info.call_args_list]


def load_linear(weight, bias=None, kind=linear.ColumnParallelLinear, **quantization):
    def build():
        rows, columns = weight[0].shape
        layer = kind(
            columns, rows, bias=bias is not None, params_dtype=torch.bfloat16, prefix="proj",
            quant_config=Fp8Config.from_config(FP8 | quantization),
        )  # fmt: skip
        values = {"weight": weight[0], "weight_scale_inv": weight[1], "bias": bias}
        for name, parameter in layer.named_parameters():
            parameter.weight_loader(parameter, values[name])
        return layer.requires_grad_(False)

    return load(build)


def load_experts(experts, **options):
    def build():
        layer = FusedMoE(
            experts.count, experts.hidden, experts.width, layer_id=0, top_k=experts.top_k,
            params_dtype=torch.bfloat16, quant_config=Fp8Config.from_config(FP8), prefix="experts",
            with_bias=bool(experts.biases), **options,
        )  # fmt: skip
        for part, pair in experts.weights.items():
            stack = "w2" if part == "w2" else "w13"
            for name, source in zip(["weight", "weight_scale_inv"], pair, strict=True):
                for expert, tensor in enumerate(source):
                    parameter = getattr(layer, f"{stack}_{name}")
                    layer.weight_loader(parameter, tensor, f"{stack}_{name}", part, expert)
        if biases := dict(experts.biases):
            layer.w2_weight_bias.data.copy_(biases.pop("w2"))
            layer.w13_weight_bias.data.copy_(torch.cat(list(biases.values()), 1))
        return layer

    return load(build)


def run(layer, experts, x, logits, **options):
    return layer(x.clone(), StandardTopKOutput(*experts.route(logits), logits), **options)


def inputs(experts):
    return tokens(33, experts.hidden), tokens(33, experts.count)


@pytest.mark.parametrize("has_deep_gemm", [False, True])
def test_a_layer_multiplies_by_the_checkpoints_bits(monkeypatch, has_deep_gemm):
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", has_deep_gemm)
    weight, bias, x = matrix(576, 256), tokens(576), tokens(2, 5, 256)
    with server():
        layer, log = load_linear(weight, bias)
        assert_near(layer(x)[0], checkpoints.linear(x, weight, bias), ROUNDING_ERROR)
    assert log == [f"Octile {octile.__version__} serves linear layers: 1."]
    assert same_bits(layer.weight, weight[0])
    assert same_bits(layer.weight_scale_inv, weight[1])
    # SGLang's models test this before they fuse a step into a layer.
    function = layer.quant_method.w8a8_block_fp8_linear
    assert (function is fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback) == has_deep_gemm


def test_rows_from_sglangs_fused_kernels_and_a_given_output():
    weight, x, out = matrix(256, 256), tokens(5, 256), tokens(5, 256)
    data, scales = oracle.quantize(x)
    by_columns = scales.new_empty(2, 8).T[:5].copy_(scales)
    with server():
        y = load_linear(weight)[0]((data, by_columns))[0]
        product = fp8_utils.deepgemm_w8a8_block_fp8_linear_with_fallback
        assert product(x, weight[0], [128, 128], weight[1], output=out) is out
    assert_near(y, checkpoints.linear(x, weight), ROUNDING_ERROR)
    assert torch.equal(out, y)


def test_a_model_trained_with_powers_of_two_gets_them(monkeypatch):
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
    weight, x = matrix(256, 256), tokens(5, 256)
    with server():
        y = load_linear(weight, scale_fmt="ue8m0")[0](x)[0]
    assert_near(y, checkpoints.linear(x, weight, power_of_two=True), ROUNDING_ERROR)


def test_a_layer_compiles_whole(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: DEVICE == "cuda")
    weight, x = matrix(256, 256), tokens(5, 256)
    with server():
        layer = load_linear(weight)[0]
        multiply = torch.compile(layer.quant_method.apply, fullgraph=True, backend="aot_eager")
        assert torch.equal(multiply(layer, x), layer(x)[0])


def test_tensor_parallel_linear_ranks_add_up():
    weight, x, total = matrix(256, 512), tokens(5, 512), 0
    for rank, part in enumerate(x.chunk(2, -1)):
        with server(rank, 2):
            total += load_linear(weight, kind=linear.RowParallelLinear)[0](part)[0].double()
    assert_near(total, checkpoints.linear(x, weight), ROUNDING_ERROR)


@pytest.mark.parametrize(
    ("flags", "block", "reason"),
    [({"fp8_gemm_runner_backend": "triton"}, 128, "--fp8-gemm-backend"), ({}, 64, "128x128")],
)
def test_linear_layers_that_stay_with_sglang(flags, block, reason):
    data, scales = matrix(256, 256)
    weight = data, scales.repeat(128 // block, 128 // block)
    first_kernel = mock.patch.object(fp8_utils, "per_token_group_quant_fp8", side_effect=EOFError)
    with server(**flags), first_kernel:
        layer, [line] = load_linear(weight, weight_block_size=[block, block])
        with pytest.raises(EOFError):
            layer(tokens(5, 256))
    assert "serves nothing. SGLang keeps linear layers" in line
    assert reason in line


@pytest.mark.parametrize(
    ("gate", "options"),
    [
        (Gate(), {}),
        (Gate(), {"inplace": False}),
        (Gate(limit=0.5), {"swiglu_limit": 0.5}),
        (
            Gate(1.702, 1.0, 0.5),
            {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False},
        ),
        (Gate(activation="gelu_tanh"), {"activation": "gelu_tanh"}),
        (Gate(activation="relu2"), {"activation": "relu2", "is_gated": False}),
    ],
)
def test_experts_with_biases(gate, options):
    experts = Experts(gate=gate, has_bias=True)
    x, logits = inputs(experts)
    with server():
        layer, log = load_experts(experts, **options)
        assert_near(run(layer, experts, x, logits), experts(x, logits), EXPERT_ERROR)
    assert log == [f"Octile {octile.__version__} serves expert layers: 1."]
    assert same_bits(layer.w2_weight, experts.weights["w2"][0])


def test_the_routed_scaling_factor_and_quantized_tokens():
    experts = Experts()
    x, logits = inputs(experts)
    padded = oracle.quantize(torch.cat([x, x[:3]]))
    with server():
        layer = load_experts(experts, routed_scaling_factor=2.5)[0]
        y = run(layer, experts, torch.zeros_like(x), logits, pre_quant_input=padded)
    assert_near(y, 2.5 * experts(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize("splits_experts", [False, True])
def test_expert_ranks_add_up(monkeypatch, splits_experts):
    monkeypatch.setattr(f"{StandardDispatcher.__module__}.get_device", lambda: DEVICE)
    experts, total = Experts(), 0
    x, logits = inputs(experts)
    for rank in (0, 1):
        with server(rank, 2, splits_experts):
            layer = load_experts(experts)[0]
            assert layer.w2_weight.numel() * 2 == experts.weights["w2"][0].numel()
            total += run(layer, experts, x, logits).double()
    assert_near(total, experts(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize(
    ("flags", "options", "reason"),
    [
        ({"moe_runner_backend": "triton"}, {}, "--moe-runner-backend"),
        ({}, {"activation": "gelu"}, "activation gelu"),
        ({}, {"gemm1_clamp_limit": 7.0}, "activation silu"),
        ({}, {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, "activation silu"),
        ({}, {"apply_router_weight_on_input": True}, "weighs or sums"),
        ({}, {"no_combine": True, "inplace": False}, "weighs or sums"),
    ],
)
def test_experts_that_stay_with_sglang(flags, options, reason):
    experts = Experts()
    with server(**flags), mock.patch.object(fused_moe, "fused_experts", side_effect=EOFError):
        layer, [line] = load_experts(experts, **options)
        with pytest.raises(EOFError):
            run(layer, experts, *inputs(experts))
    assert "serves nothing. SGLang keeps expert layers" in line
    assert reason in line


@pytest.mark.parametrize("is_invariant", [False, True])
def test_batch_invariant_mode(monkeypatch, is_invariant):
    monkeypatch.setattr(batch_invariant_ops, "_batch_invariant_MODE", is_invariant)
    experts, spies = (
        Experts(),
        {name: mock.Mock(wraps=vars(octile)[name]) for name in ("gemm", "moe")},
    )
    with server(), mock.patch.multiple(octile, **spies):
        load_linear(matrix(128, 256))[0](tokens(5, 256))
        run(load_experts(experts)[0], experts, *inputs(experts))
    assert [spy.call_args.kwargs["batch_invariant"] for spy in spies.values()] == [is_invariant] * 2


def pass_through_files(source, target, folder):
    """Returns what SGLang's saver wrote. Its loader writes in place, as weight updates do."""
    ShardedStateLoader.save_model(source, str(folder))
    loader = ShardedStateLoader(SimpleNamespace(model_loader_extra_config=None))
    loader._load_sharded_state_files(target, SimpleNamespace(is_lm_only=False), str(folder), {})
    [path] = folder.iterdir()
    return safetensors.torch.load_file(path, DEVICE)


def test_a_saved_linear_layer_has_the_checkpoints_bits(tmp_path):
    weight, x = matrix(256, 256), tokens(5, 256)
    with server():
        source, target = load_linear(weight)[0], load_linear(matrix(256, 256))[0]
        target(x)
        saved = pass_through_files(source, target, tmp_path)
        assert_near(target(x)[0], checkpoints.linear(x, weight), ROUNDING_ERROR)
    assert saved.keys() == {"weight", "weight_scale_inv"}
    assert same_bits(saved["weight"], weight[0])
    assert same_bits(saved["weight_scale_inv"], weight[1])


def test_saved_experts_have_the_checkpoints_bits(tmp_path_factory):
    experts, total = Experts(), 0
    x, logits = inputs(experts)
    for rank in (0, 1):
        with server(rank, 2):
            source, target = load_experts(experts)[0], load_experts(Experts())[0]
            run(target, experts, x, logits)
            saved = pass_through_files(source, target, tmp_path_factory.mktemp("rank"))
            total += run(target, experts, x, logits).double()
        for part, name in enumerate(["weight", "weight_scale_inv"]):
            gate, up, down = (experts.weights[each][part] for each in ("w1", "w3", "w2"))
            gate_up = torch.cat([gate.chunk(2, 1)[rank], up.chunk(2, 1)[rank]], 1)
            assert same_bits(saved[f"w13_{name}"], gate_up)
            assert same_bits(saved[f"w2_{name}"], down.chunk(2, 2)[rank])
    assert_near(total, experts(x, logits), EXPERT_ERROR)
