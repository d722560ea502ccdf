"""The fused paths of converted modules: when they are taken, and what they compute."""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import octile
from fusion_support import (
    APART,
    FUSED,
    HIDDEN,
    SHARED,
    JoinedMlp,
    Mlp,
    Projections,
    converted,
    counting_runner,
    tokens,
    unfused,
)
from octile import convert, nn
from support import assert_near, assert_same, assert_same_bits

# In FP32 the activations differ in their last bits, so that a rare one rounds to another e4m3
# number. In 16 bits, only the unfused path rounds the activation, and several in a hundred do.
ERROR = {torch.float32: 0.015, torch.float16: 0.03, torch.bfloat16: 0.03}


@pytest.fixture
def run(device, monkeypatch):
    return counting_runner(monkeypatch)


@pytest.mark.parametrize("dtype", ERROR)
@pytest.mark.parametrize("width", [256, 200])
@pytest.mark.parametrize("act", [torch.nn.SiLU(), torch.nn.GELU("tanh")], ids=["silu", "gelu"])
@pytest.mark.parametrize(
    ("kind", "expected"), [(Mlp, FUSED), (JoinedMlp, {"quantize": 1, "gemm": 2})]
)
def test_a_gated_mlp_is_fused(run, kind, expected, act, width, dtype):
    mlp, x = converted(kind(act, width).to(dtype)), tokens(dtype=dtype)
    y, counts = run(mlp, x)
    assert (counts, y.dtype) == (expected, dtype)
    assert_near(y, unfused(mlp, x), ERROR[dtype])


@pytest.mark.parametrize("kind", [Mlp, JoinedMlp, Projections])
def test_any_rows_work(run, kind):
    module = converted(kind())
    for x in (tokens(40), tokens(8, 5).transpose(0, 1), tokens(2, 2, 10), tokens(1)[0]):
        assert_near(run(module, x=x)[0], unfused(module, x), ERROR[torch.float32])
    if kind is not Projections:
        assert run(module, tokens(2, 0))[0].shape == (2, 0, HIDDEN)


def test_autocast_chooses_the_type(run, device):
    mlp, x = converted(Mlp()), tokens()
    with torch.autocast(device, torch.bfloat16):
        (y, counts), expected = run(mlp, x), unfused(mlp, x)
    assert (counts, y.dtype) == (FUSED, torch.bfloat16)
    assert_near(y, expected, ERROR[torch.bfloat16])


@pytest.mark.parametrize("kind", [Mlp, JoinedMlp, Projections])
def test_master_weights_give_the_same_bits(run, kind):
    module, x = kind(), tokens()
    master = converted(copy.deepcopy(module), trainable=True)
    assert_same(run(master, x)[0], run(converted(module), x)[0])


@pytest.mark.parametrize("kind", [Mlp, JoinedMlp, Projections])
def test_scales_stay_powers_of_two(run, kind):
    module, x = kind(), tokens()
    first = convert(next(module.children()), trainable=True)
    first._formats["weight"] = first._formats["weight"]._replace(power_of_two=True)
    assert_near(run(converted(module), x)[0], unfused(module, x), ERROR[torch.float32])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_projections_quantize_their_input_once_in_each_call(run, mode):
    module = converted(Projections())
    with mode():
        x = tokens()
        for _ in range(2):
            y, counts = run(module, x.add_(1), mode=mode)
            assert counts == {"quantize": 1, "gemm": 3}
            assert_same(y, unfused(module, x))


def _replace_forward(layer):
    layer.forward = lambda x: 2 * type(layer).forward(layer, x + 1)


CHANGES = {
    "hook": (lambda m: m.c.register_forward_hook(lambda _, __, y: 2 * y), APART),
    "pre_hook": (lambda m: m.b.register_forward_pre_hook(lambda _, x: 2 * x[0]), APART),
    "hook_on_down": (lambda m: m.a.register_forward_hook(lambda _, __, y: 2 * y), APART),
    "hook_on_act": (lambda m: m.act.register_forward_hook(lambda _, __, y: 2 * y), APART),
    "forward": (lambda m: _replace_forward(m.b), APART),
    "forward_of_act": (lambda m: _replace_forward(m.act), APART),
    "wrapped": (lambda m: setattr(m, "b", torch.nn.Sequential(m.b, torch.nn.Tanh())), APART),
    "parametrized": (
        lambda m: parametrize.register_parametrization(m.b, "weight", torch.nn.Identity()),
        APART,
    ),
    "plain_layer": (
        lambda m: setattr(m, "b", torch.nn.Linear(HIDDEN, 256)),
        {"quantize": 2, "gemm": 2},
    ),
    "other_act": (lambda m: setattr(m, "act", torch.nn.Tanh().eval()), SHARED),
    "setting": (lambda m: setattr(m, "scale", 2.0), SHARED),
    "training": (lambda m: m.train(), SHARED),
    "dropout_alone": (lambda m: m.drop.train(), SHARED),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_respected(run, change):
    mlp, x = converted(Mlp()), tokens()
    assert run(mlp, x)[1] == FUSED
    apply, expected = CHANGES[change]
    apply(mlp)
    torch.manual_seed(1)
    y, counts = run(mlp, x)
    assert counts == expected
    torch.manual_seed(1)
    assert_same(y, unfused(mlp, x))


@pytest.mark.parametrize(
    ("cls", "forward"),
    [
        (Mlp, lambda self, x: self.a(self.b(x) + self.c(x))),
        (torch.nn.SiLU, lambda self, x: functional.relu(x)),
        (nn.Linear, lambda self, x: functional.linear(x, self.weight)),
    ],
)
def test_a_class_that_is_patched_later_is_respected(run, monkeypatch, cls, forward):
    mlp, x = converted(Mlp()), tokens()
    monkeypatch.setattr(cls, "forward", forward)
    assert_same(run(mlp, x)[0], unfused(mlp, x))


@pytest.mark.parametrize(
    "watch",
    [
        lambda: torch_module.register_module_forward_hook(lambda *_: None),
        lambda: torch_module.register_module_forward_pre_hook(lambda *_: None),
        lambda: FlopCounterMode(display=False),
    ],
    ids=["hook", "pre_hook", "mode"],
)
def test_what_watches_every_module_sees_every_layer(run, watch):
    mlp, x = converted(Mlp()), tokens()
    with watch():
        assert run(mlp, x)[1] == APART
    assert run(mlp, x)[1] == FUSED


def test_hooks_on_the_module_itself_run_around_the_fused_path(run):
    mlp, x = converted(Mlp()), tokens()
    expected = -run(mlp, 2 * x)[0]
    mlp.register_forward_pre_hook(lambda _, args: 2 * args[0])
    mlp.register_forward_hook(lambda _, __, y: -y)
    y, counts = run(mlp, x)
    assert counts == FUSED
    assert_same(y, expected)


def _results(module, forward, x):
    torch.manual_seed(1)
    y = forward(module, x)
    leaves = [x, *(each for each in module.parameters() if each.requires_grad)]
    return y, *torch.autograd.grad(y.sum(), leaves)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(("kind", "inputs"), [(Mlp, 2), (Projections, 1)])
def test_training_quantizes_a_shared_input_once(device, monkeypatch, kind, inputs, trainable):
    """The MLP has dropout, and so keeps its own activation."""
    module, x = convert(kind(), trainable=trainable), tokens().requires_grad_()
    expected = _results(module, kind.forward, x)
    name = "quantize_with_transpose" if trainable else "quantize"
    monkeypatch.setattr(octile, name, spy := mock.Mock(wraps=getattr(octile, name)))
    for pair in zip(_results(module, type(module).forward, x), expected, strict=True):
        assert_same(*pair)
    assert sum(len(call.args) == 1 for call in spy.call_args_list) == inputs  # weights name a block


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(("kind", "training"), [(Mlp, False), (JoinedMlp, True)])
def test_a_gated_mlp_is_fused_with_gradients(run, kind, training, trainable):
    module, x = convert(kind(), trainable=trainable).train(training), tokens().requires_grad_()
    actual, counts = run(_results, module, type(module).forward, x, mode=contextlib.nullcontext)
    assert counts["gate_quantize"] == 1
    for pair in zip(actual, _results(module, kind.forward, x), strict=True):
        assert_near(*pair, ERROR[torch.float32])


@pytest.mark.parametrize("kind", [Mlp, Projections])
def test_a_bad_input_gets_the_layer_s_error(run, kind):
    module = converted(kind())
    with pytest.raises(ValueError, match="Linear: input has shape"):
        run(module, torch.randn(4, 64))
    with pytest.raises(ValueError, match="Linear: input has dtype"):
        run(module, tokens(dtype=torch.float64))


@pytest.mark.parametrize("kind", [Mlp, JoinedMlp, Projections])
def test_a_fused_module_looks_and_copies_as_before(run, kind):
    module, x = converted(kind()), tokens()
    assert isinstance(module, kind)
    assert type(module).__name__ == kind.__name__
    assert dict(module.named_modules()).keys() == dict(kind().named_modules()).keys()
    expected, counts = run(module, x)
    twins = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    twins.append(convert(copy.deepcopy(module)))
    for parameter in module.parameters():
        parameter.data.zero_()
    for twin in twins:
        y, again = run(twin, x)
        assert again == counts
        assert_same(y, expected)


def test_a_fused_module_is_freed_at_once(device):
    mlp = converted(Mlp())
    gc.collect()
    reference = weakref.ref(mlp)
    del mlp
    assert reference() is None


@pytest.mark.parametrize("kind", [Mlp, Projections])
def test_a_compiled_module_shares_its_input(device, kind):
    module, x, graphs = converted(kind()), tokens(), []
    torch.compiler.reset()
    compiled = torch.compile(
        module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    with torch.no_grad():
        assert_same(compiled(x), unfused(module, x))
    [shared] = [node for node in graphs[0].graph.nodes if "octile.quantize" in str(node.target)]
    data = next(iter(shared.users))
    assert len(data.users) == (2 if kind is Mlp else 3)


@pytest.mark.parametrize("kind", [Mlp, JoinedMlp, Projections])
@torch.no_grad()
def test_a_graph_captures_the_fused_path(gpu, kind):
    module, x = converted(kind().bfloat16()), tokens(dtype=torch.bfloat16)
    module(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module(x)
    x.normal_()
    graph.replay()
    assert_same(y, module(x))


@pytest.fixture
def tiny_models():
    pytest.importorskip("transformers")
    return pytest.importorskip("tiny_models")


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"quantize": 3, "gemm": 7, "gate_quantize": 1}),
        ("qwen3", {"quantize": 3, "gemm": 7, "gate_quantize": 1}),
        ("gemma2", {"quantize": 3, "gemm": 7, "gate_quantize": 1}),
        ("phi3", {"quantize": 3, "gemm": 4}),
    ],
)
def test_a_decoder_layer_is_fused_when_converted_or_loaded(
    run, device, tiny_models, tmp_path, family, expected
):
    model = convert(tiny_models.tiny_model(family, num_hidden_layers=1, layer_types=None))
    model.save_pretrained(tmp_path)
    loaded = nn.from_pretrained(tmp_path, device=device, attn_implementation="eager")
    assert_same_bits(loaded.state_dict(), model.state_dict())
    with torch_module.register_module_forward_hook(lambda *_: None):
        apart = tiny_models.logits(model)
    for each in (model, loaded):
        logits, counts = run(tiny_models.logits, each)
        assert counts == expected
        assert_near(logits, apart, 0.02)


@pytest.mark.parametrize("adapt_first", [False, True])
def test_adapters_are_never_bypassed(run, tiny_models, adapt_first):
    peft = pytest.importorskip("peft")
    model = tiny_models.tiny_model("llama", num_hidden_layers=1)
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    if adapt_first:
        model = converted(peft.get_peft_model(model, config))
    else:
        model = peft.get_peft_model(convert(model), config).eval()
    assert run(tiny_models.logits, model)[1] == {"quantize": 7, "gemm": 7}
    merged = model.merge_and_unload()
    assert run(tiny_models.logits, merged)[1] == {"quantize": 3, "gemm": 7, "gate_quantize": 1}


def test_offloaded_layers_are_called(run, device):
    accelerate = pytest.importorskip("accelerate")
    mlp, x = converted(Mlp()), tokens()
    expected = unfused(mlp, x)
    y, counts = run(accelerate.cpu_offload(mlp, torch.device(device)), x)
    assert counts == APART
    assert_same(y, expected)
