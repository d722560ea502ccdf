"""The gated MLP and the experts, each as one autograd function."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import octile
import oracle
from octile import Gate, convert, nn
from octile._bench.suites import SUITES
from octile._bench.training import TrainingStep
from octile._measure.shape import TrainShape
from octile.nn._gated import dense
from support import assert_near, assert_same
from training_support import INPUTS, ROWS, Product, Step, WeightedProduct, assert_all_same, captured

KINDS = pytest.mark.parametrize("kind", ["mlp", "experts"])
GATES = [Gate(), Gate(1.702, 1.0, 1.0), Gate(activation="gelu_tanh"), Gate(activation="relu2")]


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(dense, "_LEAST_SLAB_ROWS", 64)
    monkeypatch.setattr(dense, "_LEAST_SLAB_ELEMENTS", 1)


def spying_on(name):
    return mock.patch.object(octile, name, wraps=getattr(octile, name))


def assert_near_oracle(actual, expected):
    """What is left is the rare value that a sum's last bits tip to the next e4m3 number."""
    for ours, right in zip(actual, expected, strict=True):
        assert_near(ours, right, 0.015 if ours.is_cuda else 0.002)


def with_gradients(function, leaves, grad):
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))]


def doubled(leaves):
    return [leaf.detach().double().requires_grad_() for leaf in leaves]


def linear(x, weight, bias):
    return Product.apply(x, weight, nn.Recipe()) + bias


def with_biases(step):
    for name in ("gate_up_proj", "down_proj"):
        bias = torch.randn(step.layer.get_parameter(name).shape[:2], dtype=step.x.dtype) / 4
        step.layer.register_parameter(f"{name}_bias", torch.nn.Parameter(bias))
    step.weights = list(step.layer.parameters())
    return step


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("gate", GATES, ids=str)
@pytest.mark.parametrize(
    ("width", "tokens", "calls"), [(256, 100, 1), (256, 450, 4), (128, 300, 3), (200, 100, 0)]
)
def test_an_mlp_with_any_activation(device, gate, width, tokens, calls):
    layer = nn.GatedMLP(INPUTS, width, bias=True, gate=gate)
    x, grad = torch.randn(2, 2, tokens // 2, INPUTS)
    leaves = [x.requires_grad_(), *layer.parameters()]

    def exact(x, up, up_bias, down, down_bias):
        hidden = oracle.gated(linear(x.flatten(0, 1), up, up_bias), gate)
        return linear(hidden, down, down_bias).view_as(x)

    with spying_on("gate_backward") as spy:
        actual = with_gradients(lambda x, *_: layer(x), leaves, grad)
    assert spy.call_count == calls
    assert_near_oracle(actual, with_gradients(exact, doubled(leaves), grad))


class ThreeLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(INPUTS, 128) for _ in range(2))
        self.down, self.act = torch.nn.Linear(128, INPUTS), torch.nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize(("tokens", "calls"), [(100, 1), (250, 2)])
def test_a_converted_mlp_with_gate_and_up_apart(device, tokens, calls):
    layer, (x, grad) = convert(ThreeLayers(), trainable=True), torch.randn(2, tokens, INPUTS)
    leaves = [x.requires_grad_(), *layer.parameters()]

    def exact(x, *rest):
        sums = torch.cat([linear(x, *rest[:2]), linear(x, *rest[2:4])], 1)
        return linear(oracle.gated(sums, Gate()), *rest[4:])

    with spying_on("gate_backward") as spy:
        actual = with_gradients(lambda x, *_: layer(x), leaves, grad)
    assert spy.call_count == calls
    assert_near_oracle(actual, with_gradients(exact, doubled(leaves), grad))
    with torch.no_grad():  # as in the first pass of reentrant checkpointing
        assert_same(layer(x), actual[0])


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe", "gpt_oss", "nemotron_h"])
def test_a_converted_model_trains_fused_under_checkpointing(device, family):
    """GPT-OSS's experts are transposed and interleaved, and Nemotron's have no gate."""
    pytest.importorskip("transformers")
    model = pytest.importorskip("tiny_models").tiny_model(family)
    model, ids = convert(model, trainable=True).train(), torch.arange(2, 66).view(2, 32)

    def gradients():
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    with mock.patch("octile.nn._gated.common.BLOCK", 1000):  # which no width is a multiple of
        stepwise = gradients()
    model.gradient_checkpointing_enable()
    with spying_on("gate_backward") as spy:
        fused = gradients()
    assert spy.call_count > 0
    assert_near(fused, stepwise, 0.1)  # they round at other points


def test_experts_with_biases(device):
    step = with_biases(Step("experts"))
    ids, mix = step.routing
    leaves = [step.x, mix.masked_fill(ids < 0, torch.nan).requires_grad_(), *step.weights]

    def exact(x, mix, up, down, up_bias, down_bias):
        y = torch.zeros_like(x)
        for expert in range(len(up)):
            tokens, choices = (ids == expert).nonzero().T
            hidden = oracle.gated(linear(x[tokens], up[expert], up_bias[expert]), Gate())
            shares = mix[tokens, choices]
            outputs = WeightedProduct.apply(hidden, down[expert], shares, False)
            y = y.index_add(0, tokens, outputs + shares[:, None] * down_bias[expert])
        return y

    actual = with_gradients(lambda x, mix, *_: step.layer(x, ids, mix), leaves, step.grad)
    assert_near_oracle(actual, with_gradients(exact, doubled(leaves), step.grad))


@KINDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_types(device, kind, dtype):
    """Gate and up are rounded to BF16, which tips several activations in a hundred."""
    step = Step(kind, dtype=dtype)
    for actual, expected in zip(step.results(), step.exact(), strict=True):
        assert actual.dtype == dtype
        assert_near(actual, expected, 0.03)


@pytest.mark.parametrize("kind", ["mlp", "experts", "converted"])
def test_each_gradient_alone_has_the_same_bits(device, kind):
    step = with_biases(Step(kind)) if kind == "experts" else Step("mlp")
    if kind == "converted":
        step.layer = convert(ThreeLayers(), trainable=True)
    leaves = [step.x, *step.routing[1:], *step.layer.parameters()]
    for leaf in leaves:
        leaf.requires_grad_()
    together = torch.autograd.grad(step.forward(), leaves, step.grad)
    for wanted, expected in zip(leaves, together, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        assert_same(torch.autograd.grad(step.forward(), wanted, step.grad)[0], expected)


@KINDS
def test_unwritten_memory_reaches_no_result(device, kind, monkeypatch):
    step, new_empty = Step(kind), torch.Tensor.new_empty
    expected = step.results()

    def poisoned(tensor, *args, **kwargs):
        result = new_empty(tensor, *args, **kwargs)
        result.untyped_storage().fill_(0xFF)
        return result

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    assert_all_same(step.results(), expected)


@KINDS
@pytest.mark.usefixtures("small_slabs")
def test_a_retained_graph_runs_again(device, kind):
    step = Step(kind)
    y, leaves = step.forward(), [step.x, *step.weights]
    first = torch.autograd.grad(y, leaves, step.grad, retain_graph=True)
    assert_all_same(torch.autograd.grad(y, leaves, step.grad), first)


@KINDS
@pytest.mark.parametrize("way", ["reentrant", "plain", "selective"])
def test_checkpointing_changes_no_bit(device, kind, way):
    step, options = Step(kind), {"use_reentrant": way == "reentrant"}
    if way == "selective":
        kept = [torch.ops.octile.gemm.default, torch.ops.octile.grouped_gemm.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)
    recomputed = functools.partial(checkpoint, step.layer, **options)
    assert_all_same(step.results(recomputed), step.results())


@KINDS
@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_it_compiles_to_one_graph(device, kind, backend, dynamic):
    torch.compiler.reset()
    step = Step(kind, dtype=torch.bfloat16)
    compiled = torch.compile(step.layer, backend=backend, fullgraph=True, dynamic=dynamic)
    assert_all_same(step.results(compiled), step.results())


@KINDS
@pytest.mark.usefixtures("small_slabs")
def test_a_graph_follows_new_inputs(gpu, kind):
    step = Step(kind, dtype=torch.bfloat16)
    graph, results = captured(step.results)
    step.x.detach().normal_()
    if step.routing:
        step.routing[0].random_(0, 3)
    graph.replay()
    assert_all_same(results, step.results())


def test_an_mlp_without_tokens(device):
    layer, x = nn.GatedMLP(INPUTS, 128, bias=True), torch.randn(0, INPUTS, requires_grad=True)
    gradients = torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()])
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
@pytest.mark.parametrize("converts", [False, True])
def test_an_mlp_calls_a_layer_that_has_a_hook(device, hook, converts):
    layer = convert(ThreeLayers(), trainable=True) if converts else nn.GatedMLP(INPUTS, 128)
    seen = []
    getattr(next(layer.children()), hook)(lambda *_: seen.append(1))
    layer(torch.randn(5, INPUTS, requires_grad=True)).sum().backward()
    assert seen == [1]


def test_bad_arguments(device):
    with pytest.raises(ValueError, match="GatedMLP: gate's activation is 'tanh'"):
        nn.GatedMLP(8, 128, gate=Gate(activation="tanh"))
    with pytest.raises(TypeError, match="GatedMLP: gate is 'silu'"):
        nn.GatedMLP(8, 128, gate="silu")
    with pytest.raises(ValueError, match=r"input has shape \[2, 9\]"):
        nn.GatedMLP(8, 128)(torch.randn(2, 9))


def saved_by(step):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        step.forward()
    return saved


def test_experts_save_one_tensor_with_a_row_for_each_choice(device):
    saved = saved_by(Step("experts"))
    assert [each.shape for each in saved if each.ndim > 1 and max(each.shape) >= 2 * ROWS] == [
        (2 * ROWS, 256)
    ]


@pytest.mark.parametrize("kind", ["dense", "grouped", "mlp", "experts", "ragged"])
def test_frozen_weights_keep_their_transposes_until_they_are_written(device, kind):
    step = Step(kind, nn.Recipe(keep_transposes=True))
    step.layer, step.weights = convert(step.layer), []
    plain = convert(copy.deepcopy(step.layer), recipe=nn.Recipe())

    def transposes():
        return [each for each in saved_by(step) if each.dtype == oracle.E4M3]

    earlier = transposes()
    assert {each.stride(-1) for each in earlier} == {1}
    assert [each.data_ptr() for each in transposes()] == [each.data_ptr() for each in earlier]
    for write in (lambda weight: weight.data.neg_(), lambda weight: weight.e4m3[..., :8].zero_()):
        for weight in (*step.layer.parameters(), *plain.parameters()):
            write(weight)
        for pair in zip(step.results(), step.results(plain), strict=True):
            assert_near(*pair, 1e-5)  # another plan may add in another order


def peak_bytes_on_cpu(run):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        run()
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    events.sort(key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize(
    "shape",
    [
        TrainShape.of_mlp(512, 256, 768),
        TrainShape.of_mlp(1024, 128, 384),
        TrainShape("train_moe", 1024, 16, 384, 128, 8),
    ],
    ids=str,
)
def test_the_peak_of_memory_in_the_benchmark_s_proportions(shape):
    step = TrainingStep(shape, torch.device("cpu"))
    ours, plain = (peak_bytes_on_cpu(lambda f=f: step.run(f)) for f in step.contenders().values())
    assert ours < 0.8 * plain


@pytest.mark.parametrize(
    "shape", [*SUITES["train_mlp"].shapes, *SUITES["train_moe"].shapes], ids=str
)
def test_the_peak_of_memory_in_the_benchmark(gpu, shape):
    step = TrainingStep(shape, torch.device(gpu))
    ours, plain = (step.contenders()[name] for name in ("octile", "bf16"))
    step.run(plain)  # which allocates cuBLAS's workspace
    assert step.peak_bytes(ours) < 0.8 * step.peak_bytes(plain)


@pytest.mark.parametrize("name", ["gate_up_proj_bias", "down_proj_bias"])
def test_experts_add_a_bias_that_is_no_longer_a_parameter(device, name):
    """FSDP1, DataParallel and parametrizations also put a plain tensor in its place."""
    step = with_biases(Step("experts"))
    expected = step.results()
    prune.identity(step.layer, name)
    assert_all_same(step.results(), expected)


@pytest.mark.parametrize("kind", ["dense", "grouped", "mlp", "experts", "ragged"])
def test_a_zero_gradient_that_has_no_memory(device, kind):
    step = Step(kind)
    leaves = [step.x, *step.weights]
    grads = torch.autograd.grad(step.forward().sgn().sum(), leaves)
    assert_all_same(grads, [torch.zeros_like(leaf) for leaf in leaves])


def test_the_mlp_refuses_a_gradient_penalty(device):
    x = torch.randn(4, 128, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(nn.GatedMLP(128, 128)(x).sum(), x, create_graph=True)
