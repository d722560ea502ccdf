"""vLLM's expert layers, with the plugin."""

import dataclasses
from unittest import mock

import pytest
import torch

from checkpoints import EXPERT_ERROR, Experts, matrix, same_bits, tokens
from test_vllm_linear import COMPRESSED
from vllm_support import FP8, Loaded, as_rank, captured, configure

# isort: split
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.oracle.fp8 import select_fp8_moe_backend
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.model_loader import reload
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP

import octile
import oracle
from octile import Gate
from stand_in_gpu import DEVICE
from support import assert_near


def make_layer(experts, config, **options):
    return factory.FusedMoEFactory(
        experts.count, experts.top_k, experts.hidden, experts.width, prefix="layers.0.experts",
        quant_config=config.quant_config, has_bias=bool(experts.biases),
        custom_routing_function=lambda gating_output, **unused: experts.route(gating_output),
        **options,
    )  # fmt: skip


def fill(layer, experts):
    """Through vLLM's loader, which takes this rank's shard."""
    routed = layer.routed_experts
    for name, parameter in list(routed.named_parameters()):
        stack, _, kind = name.partition("_")
        for part in [part for part in experts.weights if (part == "w2") == (stack == "w2")]:
            source = (
                experts.biases[part] if kind == "bias" else experts.weights[part]["scale" in kind]
            )
            for expert, tensor in enumerate(source):
                parameter.weight_loader(parameter, tensor, name, part, expert)
    return layer


def load(experts, config=None, place=(0, 1), **options):
    config = config or configure()
    loaded = Loaded(lambda: fill(make_layer(experts, config, **options), experts), config, *place)
    assert "Octile" in loaded.module.routed_experts.quant_method.experts_cls.__name__
    return loaded


def inputs(experts, count=33):
    return tokens(count, experts.hidden), tokens(count, experts.count)


def test_experts_multiply_by_the_checkpoints_bits():
    experts = Experts()
    layer = load(experts)
    assert layer.log == [f"Octile {octile.__version__} serves expert layers: 1."]
    routed = layer.module.routed_experts
    for part, (gate_up, down) in enumerate(
        [("w13_weight", "w2_weight"), ("w13_weight_scale_inv", "w2_weight_scale_inv")]
    ):
        gate, up = getattr(routed, gate_up).chunk(2, 1)
        for name, tensor in {"w1": gate, "w3": up, "w2": getattr(routed, down)}.items():
            assert same_bits(tensor, experts.weights[name][part])
    for count in (1, 33):
        x, logits = inputs(experts, count)
        assert_near(layer(x.clone(), logits), experts(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize(
    ("gate", "options"),
    [
        (Gate(limit=0.5), {"swiglu_limit": 0.5}),
        (
            Gate(1.702, 1.0, 0.5),
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 0.5}
            | {"swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        ),
        (Gate(activation="gelu_tanh"), {"activation": "gelu_tanh"}),
        (Gate(activation="relu2"), {"activation": "relu2_no_mul", "ckpt_names": ("a", "b", None)}),
    ],
)
def test_activations_and_biases(gate, options):
    experts = Experts(gate=gate, has_bias=True)
    x, logits = inputs(experts)
    assert_near(load(experts, **options)(x.clone(), logits), experts(x, logits), EXPERT_ERROR)


def test_router_weights_on_the_input():
    experts = Experts(top_k=1)
    x, logits = inputs(experts)
    y = load(experts, apply_router_weight_on_input=True)(x.clone(), logits)
    assert_near(y, experts(x, logits, weigh_inputs=True), EXPERT_ERROR)


def test_compressed_tensors_checkpoints():
    experts = Experts()
    x, logits = inputs(experts)
    layer = load(experts, configure(quantization=COMPRESSED))
    assert_near(layer(x.clone(), logits), experts(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize("is_captured", [False, True])
def test_shared_experts(is_captured):
    experts, config = Experts(), configure()
    weights = {"gate_up_proj": matrix(256, 256), "down_proj": matrix(256, 128)}

    def build():
        shared = Qwen3MoeMLP(256, 128, "silu", config.quant_config, False, prefix="shared")
        for name, (data, scales) in weights.items():
            getattr(shared, name).weight.data.copy_(data)
            getattr(shared, name).weight_scale_inv.data.copy_(scales)
        return fill(make_layer(experts, config, shared_experts=shared), experts)

    layer, (x, logits) = Loaded(build, config), inputs(experts)
    assert layer.log[0].endswith("serves linear layers: 2, expert layers: 1.")
    hidden = oracle.gated(oracle.product(oracle.quantize(x), weights["gate_up_proj"]), Gate())
    expected = experts(x, logits) + oracle.product((hidden, None), weights["down_proj"])

    def run():
        return layer(x.clone(), logits)

    assert_near((captured(run) if is_captured else run)(), expected, EXPERT_ERROR)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_graph_replays_with_new_routes_and_padding(ranks):
    experts, total = Experts(), 0
    (x, logits), real = inputs(experts, 16), slice(11)
    for rank in range(ranks):
        layer = load(experts, configure(enable_expert_parallel=True), (rank, ranks))
        buffers = inputs(experts, 16)
        replay = captured(lambda layer=layer, held=buffers: layer(held[0].clone(), held[1]))
        for buffer, values in zip(buffers, (x, logits), strict=True):
            buffer.fill_(torch.nan)[real] = values[real]
        total += replay().double()
    assert_near(total[real], experts(x[real], logits[real]), EXPERT_ERROR)
    assert not total[real.stop :].any()


def test_an_empty_batch():
    experts = Experts()
    assert load(experts)(*inputs(experts, 0)).shape == (0, experts.hidden)


def test_reloaded_weights_reach_calls_and_graphs():
    """At this width, the second rank's hidden units are reordered each time."""
    old, new = (Experts(384, count=4, has_bias=True) for _ in range(2))
    (x, logits), called, replayed = inputs(old), 0, 0
    for rank in (0, 1):
        config = configure()

        def build(config=config):
            layer = make_layer(old, config)
            reload.record_metadata_for_reloading(layer)
            return fill(layer, old)

        layer = Loaded(build, config, rank, 2)
        replay = captured(lambda layer=layer: layer(x.clone(), logits))
        with as_rank(rank, 2), set_current_vllm_config(config), torch.device(DEVICE):
            reload.initialize_layerwise_reload(layer.module)
            fill(layer.module, new)
            reload.finalize_layerwise_reload(layer.module, config.model_config)
        replayed += replay().double()
        called += layer(x.clone(), logits).double()
    assert_near(called, new(x, logits), EXPERT_ERROR)
    assert torch.equal(replayed, called)


@pytest.mark.parametrize(
    ("width", "ranks", "stored", "has_bias"),
    [
        (512, 2, 256, True),
        (768, 4, 192, True),  # odd ranks start inside a block
        (512, 8, 64, False),
        (640, 2, 320, False),
        (768, 8, 128, False),  # 96, padded: the last two ranks hold nothing
        (1408, 4, 384, False),  # 352, padded
    ],
)
def test_tensor_parallel_ranks_add_up(width, ranks, stored, has_bias):
    experts = Experts(width, count=4, has_bias=has_bias)
    x, logits = inputs(experts)
    layers = [load(experts, place=(rank, ranks)) for rank in range(ranks)]
    assert {layer.module.routed_experts.w2_weight.shape[2] for layer in layers} == {stored}
    assert [len(layer.log) for layer in layers] == [1] + [0] * (ranks - 1)
    total = sum(layer(x.clone(), logits).double() for layer in layers)
    assert_near(total, experts(x, logits), EXPERT_ERROR)


def test_shards_without_a_gate_add_up():
    experts = Experts(384, count=4, gate=Gate(activation="relu2"))
    options = {"activation": "relu2_no_mul", "ckpt_names": ("a", "b", None)}
    x, logits = inputs(experts)
    total = sum(load(experts, None, (rank, 2), **options)(x.clone(), logits) for rank in (0, 1))
    assert_near(total, experts(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize("width", [192, 352])
def test_a_checkpoint_whose_last_block_is_short(width):
    experts = Experts(width, count=4)
    x, logits = inputs(experts)
    assert_near(load(experts)(x.clone(), logits), experts(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize("ranks", [2, 3])
def test_expert_parallel_ranks_add_up(ranks):
    experts, config = Experts(has_bias=True), configure(enable_expert_parallel=True)
    x, logits = inputs(experts)
    layers = [load(experts, config, (rank, ranks)) for rank in range(ranks)]
    assert sum(len(layer.module.routed_experts.w2_weight) for layer in layers) == experts.count
    total = 0
    for layer in layers:
        # The ranks share a config, in which vLLM finds a layer by its name.
        config.compilation_config.static_forward_context["layers.0.experts"] = layer.module
        total += layer(x.clone(), logits).double()
    assert_near(total, experts(x, logits), EXPERT_ERROR)


def test_tokens_may_arrive_quantized_from_other_ranks():
    experts = Experts()
    routed, (x, logits) = load(experts).module.routed_experts, inputs(experts)
    (data, scales), (weights, ids), y = oracle.quantize(x), experts.route(logits), x.clone()
    routed.quant_method.moe_kernel.fused_experts.apply(
        y, data, routed.w13_weight, routed.w2_weight, weights, ids.long(), routed.activation,
        experts.count, None, scales, None, None, None, None, False,
    )  # fmt: skip
    assert_near(y, experts(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize("is_invariant", [False, True])
def test_batch_invariant_mode(monkeypatch, is_invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_invariant)))
    experts = Experts(128, hidden=2048, count=4)
    layer, (x, logits) = load(experts), inputs(experts, 100)
    with mock.patch.object(octile, "moe", wraps=octile.moe) as moe:
        alone, among_others = layer(x[:1].clone(), logits[:1]), layer(x.clone(), logits)[:1]
    assert {call.kwargs["batch_invariant"] for call in moe.call_args_list} == {is_invariant}
    assert torch.equal(alone, among_others) or not is_invariant


def test_a_step_added_to_the_experts_is_never_skipped():
    experts = Experts()
    layer = load(experts)
    layer.module.routed_experts.quant_method.moe_kernel.fused_experts.post_gemm2_hook = print
    with pytest.raises(RuntimeError, match="--moe-backend triton"):
        layer(*inputs(experts))


def selected(config, experts=None, place=(0, 1), **options):
    """Stops before the weights are processed, which vLLM's own kernels may do on the GPU."""
    built = []

    def build():
        built.append(make_layer(experts or Experts(), config, **options))
        return torch.nn.Module()

    log = Loaded(build, config, *place).log
    return built[0].routed_experts, log


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"moe_backend": "triton"}, {}, "--moe-backend is triton"),
        ({"quantization": FP8 | {"weight_block_size": [64, 64]}}, {}, "128x128"),
        ({"enable_lora": True}, {}, "LoRA"),
        ({}, {"activation": "gelu"}, "activation gelu"),
        ({}, {"activation": "swigluoai"}, "activation swigluoai"),
        ({}, {"swiglu_alpha": 2.0}, "activation silu"),
        ({}, {"experts": Experts(640), "place": (0, 4)}, "a width of 160"),
        ({"moe_backend": "triton"}, {"experts": Experts(768), "place": (0, 8)}, "triton"),
    ],
)
def test_what_stays_with_vllm(settings, options, reason):
    routed, [line] = selected(configure(**settings), **options)
    assert routed.quant_method.experts_cls.__name__ == "TritonExperts"
    assert not routed.moe_config.tp_shard_with_padding
    assert "serves nothing. vLLM keeps expert layers" in line
    assert reason in line


def test_models_with_experts_of_their_own_keep_them(monkeypatch):
    config = configure()
    monkeypatch.setattr(type(config.model_config), "architectures", ["ErgoForCausalLM"])
    assert selected(config)[0].quant_method.experts_cls.__name__ == "TritonExperts"


@pytest.mark.parametrize("quantization", [None, FP8 | {"weight_block_size": None}])
def test_other_models_hear_nothing_of_octile(quantization):
    assert selected(configure(quantization=quantization))[1] == []


@pytest.mark.parametrize(
    ("back_end", "is_served"),
    [
        ("allgather_reducescatter", True),
        ("deepep_high_throughput", True),
        ("deepep_low_latency", False),
        ("deepep_v2", False),
    ],
)
def test_all_to_all_back_ends(back_end, is_served):
    config = configure()
    moe = selected(config)[0].moe_config
    moe.moe_parallel_config = dataclasses.replace(
        moe.moe_parallel_config, use_ep=True, dp_size=2, ep_size=2, all2all_backend=back_end
    )
    keys, chosen = (quant_utils.kFp8Static128BlockSym, quant_utils.kFp8Dynamic128Sym), []
    Loaded(lambda: chosen.extend(select_fp8_moe_backend(moe, *keys)) or torch.nn.Module(), config)
    assert (chosen[1].__name__ == "OctileExperts") == is_served
