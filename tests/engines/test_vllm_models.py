"""Whole models of vLLM's, from a checkpoint on disk, eagerly and through vLLM's compiler."""

import collections
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import checkpoints
from checkpoints import matrix, tokens
from stand_in_gpu import DEVICE, IS_NEEDED
from vllm_support import Loaded, captured, configure

# isort: split
from vllm import envs, ir
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

import octile
from octile.integrations import _ops
from octile.integrations.vllm import compilation
from support import assert_near
from tools.engines.models import logit_error, write_checkpoint

LAYERS = 2
SMALL = {
    "num_hidden_layers": LAYERS, "hidden_size": 256, "intermediate_size": 384, "head_dim": 128,
    "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 256,
    "tie_word_embeddings": False,
}  # fmt: skip
# Every expert takes every token, so that no rounding changes a route.
EXPERTS = {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4}
# Each of eight products rounds its input to e4m3, which alone costs 0.027.
LOGIT_ERROR = 0.027 * 8**0.5
STEPS = ["gemm", "moe", "gate_quantize", "rms_norm_quantize", "add_rms_norm_quantize"]


def attend(impl, layer, query, key, value, kv_cache, attn_metadata, output, **unused):
    """For one whole sequence, which needs neither a cache nor vLLM's GPU kernel."""
    heads = (each.transpose(0, 1) for each in (query, key, value))
    attention = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    return output.copy_(attention.transpose(0, 1))


def route(hidden_states, gating_output, topk, *unused, **others):
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights, ids.int(), None


@pytest.fixture(autouse=True)
def _without_vllms_gpu_kernels(monkeypatch):
    monkeypatch.setattr(TritonAttentionImpl, "forward", attend)
    monkeypatch.setattr(TritonAttentionImpl, "do_kv_cache_update", lambda *unused: None)
    if IS_NEEDED:
        router = "vllm.model_executor.layers.fused_moe.router.fused_topk_router"
        monkeypatch.setattr(f"{router}.fused_topk", route)
    yield
    torch.compiler.reset()


def serve(folder, is_compiled):
    native = {name: ["native"] for name in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")}
    eager = {"enforce_eager": True, "ir_op_priority": native}
    eager["compilation_config"] = {"custom_ops": ["none"]}
    compiled = {"compilation_config": {"cudagraph_mode": "NONE"}}
    config = configure(folder, **(compiled if is_compiled else eager))

    weights = safetensors.torch.load_file(folder / "model.safetensors").items()
    return Loaded(
        lambda: initialize_model(config), config, fill=lambda model: model.load_weights(weights)
    )


def count_steps(run):
    spies = {name: mock.Mock(wraps=getattr(octile, name)) for name in STEPS}
    with mock.patch.multiple(octile, **spies):
        result = run()
    counts = collections.Counter({name: spy.call_count for name, spy in spies.items()})
    for call in spies["gemm"].call_args_list:
        counts["quantizing"] += isinstance(call.args[0], torch.Tensor)
    return result, dict(+counts)


@pytest.mark.parametrize(
    ("settings", "is_compiled", "steps"),
    [
        ({"model_type": "llama"}, False, {"gemm": 8, "quantizing": 6, "gate_quantize": 2}),
        (
            {"model_type": "qwen3"},
            True,
            {"gemm": 8, "quantizing": 2, "gate_quantize": 2}
            | {"rms_norm_quantize": 1, "add_rms_norm_quantize": 3},
        ),
        (
            {"model_type": "qwen3_moe"} | EXPERTS,
            True,
            {"gemm": 4, "quantizing": 2, "moe": 2}
            | {"rms_norm_quantize": 1, "add_rms_norm_quantize": 1},
        ),
    ],
    ids=["llama-eager", "qwen3-compiled", "qwen3_moe-compiled"],
)
def test_logits_agree_with_transformers_in_fp32(tmp_path, settings, is_compiled, steps):
    reference = write_checkpoint(tmp_path, SMALL | settings, DEVICE)
    model = serve(tmp_path, is_compiled)

    def error_at(count):
        ids, positions = torch.randint(256, (count,)).to(DEVICE), torch.arange(count).to(DEVICE)
        logits = model(ids, positions).float() @ reference.lm_head.weight.T
        return logit_error(logits.detach(), reference(ids[None]).logits[0].detach())

    assert error_at(40) < LOGIT_ERROR  # this compiles
    for count in (1, 23):
        error, counted = count_steps(lambda count=count: error_at(count))
        assert error < LOGIT_ERROR
        assert counted == steps

    ids, positions = torch.zeros(16, dtype=torch.int64).to(DEVICE), torch.arange(16).to(DEVICE)
    replay = captured(lambda: model(ids, positions))
    ids.random_(256)
    assert torch.equal(replay(), model(ids, positions))


def test_graphs_with_and_without_octile_are_cached_apart(monkeypatch):
    from test_vllm_linear import load

    config = configure()
    monkeypatch.delitem(envs.environment_variables, compilation._CACHE_FACTOR, raising=False)
    stock = aot_compile_hash_factors(config)
    load(matrix(128, 128), config=configure(linear_backend="cutlass"))
    assert aot_compile_hash_factors(config) == stock
    load(matrix(128, 128))
    assert aot_compile_hash_factors(config) != stock


def swiglu(x):
    gate, up = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.nn.functional.silu(gate) * up


def norm(x, dtype=torch.bfloat16, **options):
    weight = torch.linspace(0.5, 1.5, x.shape[-1], dtype=dtype, device=x.device)
    return ir.ops.rms_norm(x, weight, 1e-6, **options)


def both(first, second):
    return lambda x, layer: first(y := norm(x), layer) + second(y, layer)


def plain(x, layer):
    return layer(x)


silu = torch.nn.functional.silu
GRAPHS = {
    "two readers of a norm": (both(plain, plain), ["rms_norm_quantize"]),
    "a norm that is needed in BF16": (both(plain, lambda y, layer: y), []),
    "readers that round differently": (both(plain, lambda y, layer: layer(y, True)), []),
    "an FP32 weight": (lambda x, layer: layer(norm(x, torch.float32)), []),
    "a norm over some columns": (lambda x, layer: layer(norm(x, variance_size=128)), []),
    "swiglu": (lambda x, layer: layer(swiglu(x)), ["gate_quantize"]),
    "swiglu of a product": (lambda x, layer: layer(swiglu(layer(x))), ["gate_quantize"]),
    "a product that is needed too": (
        lambda x, layer: layer(swiglu(y := layer(x))) + y,
        ["gate_quantize"],
    ),
    "up before gate": (lambda x, layer: layer(silu(x[:, 128:]) * x[:, :128]), []),
    "a part of the columns": (lambda x, layer: layer(silu(x[:, :64]) * x[:, 64:128]), []),
    "another activation": (lambda x, layer: layer(x[:, :128].sigmoid() * x[:, 128:]), []),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_pass_fuses_only_what_it_can(name):
    function, expected = GRAPHS[name]
    weights = {columns: matrix(256, columns) for columns in (64, 128, 256)}

    def run(x, weights):
        def layer(x, power_of_two=False):
            return _ops.linear(x, None, *weights[x.shape[-1]], None, power_of_two, False, x.dtype)

        return function(x, layer)

    x = tokens(9, 256)
    native = ir.ops.rms_norm.set_priority(["native"])
    with native, ir.enable_torch_wrap(True), torch.no_grad():
        module = make_fx(run, select_decomp_table(), tracing_mode="fake")(x, weights)
        compilation.FusionPass(norms=True, activations=True)(module.graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        names = [str(node.target).split(".") for node in module.graph.nodes]
        fused = [name[1] for name in names if name[0] == "octile_engines" and name[1] != "linear"]
        assert fused == expected
        # Fused steps skip a rounding to BF16, which moves a few values to the next e4m3 number.
        assert_near(module(x, weights), run(x, weights), checkpoints.EXPERT_ERROR)
