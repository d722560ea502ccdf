"""The layers, against the same layers in FP32."""

import copy
import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import octile
import oracle
from octile import nn
from oracle import E4M3
from support import assert_same, int32

E8M0 = torch.float8_e8m0fnu
ENDS = [130, 130, 131, 300]


def decibels(actual, expected):
    error = (actual.double() - expected.double()).norm()
    return (20 * torch.log10(expected.double().norm() / error)).item()


def held(layer):
    return layer.weight.e4m3, layer.weight_scale_inv


class Case:
    """A dense or grouped layer with an input, an output gradient and the exact answers."""

    def __init__(self, grouped, k=200, n=136, dtype=torch.float32, **options):
        if grouped:
            self.layer = nn.GroupedLinear(len(ENDS), k, n, bias=True, dtype=dtype, **options)
        else:
            self.layer = nn.Linear(k, n, dtype=dtype, **options)
        self.routing = (int32(ENDS),) if grouped else ()
        self.x = torch.randn(ENDS[-1], k, dtype=dtype, requires_grad=True)
        self.grad = torch.randn(ENDS[-1], n, dtype=dtype)

    def forward(self, x=None):
        return self.layer(self.x if x is None else x, *self.routing)

    def results(self, y):
        """The output, and the gradients of input, weight and bias."""
        self.layer.zero_grad()
        self.x.grad = None
        y.backward(self.grad.to(y.dtype))
        return y, self.x.grad, self.layer.weight.grad, self.layer.bias.grad

    def exact(self):
        weight = self.layer.weight if self.layer.trainable else oracle.values(held(self.layer))
        leaves = [part.detach().float() for part in (self.x, weight, self.layer.bias)]
        x, weight, bias = (leaf.requires_grad_() for leaf in leaves)
        if self.routing:
            y = torch.cat(list(map(torch.nn.functional.linear, x.tensor_split(ENDS), weight, bias)))
        else:
            y = torch.nn.functional.linear(x, weight, bias)
        return y, *torch.autograd.grad(y, leaves, self.grad.float())

    def check(self, results):
        for actual, expected in zip(results, self.exact(), strict=True):
            assert actual is None or decibels(actual, expected) >= 25


@pytest.fixture(params=[False, True], ids=["dense", "grouped"])
def grouped(request):
    return request.param


@pytest.fixture
def calls(monkeypatch):
    """The names of the operations that run."""
    names = []

    def spy(name, function):
        return lambda *args, **kwargs: names.append(name) or function(*args, **kwargs)

    for name in ("quantize", "quantize_transposed", "quantize_with_transpose", "gemm"):
        monkeypatch.setattr(octile, name, spy(name, getattr(octile, name)))

    def quantize_gradient(*args, out, function=octile.quantize_gradient, **kwargs):
        parts = [part for part in ("direct", "transposed") if getattr(out, part) is not None]
        names.append(" ".join(["quantize_gradient", *parts]))
        return function(*args, out=out, **kwargs)

    monkeypatch.setattr(octile, "quantize_gradient", quantize_gradient)
    return names


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("k", "n"), [(256, 384), (200, 136), (33, 7)])
def test_output_and_gradients(device, grouped, k, n, dtype):
    case = Case(grouped, k, n, dtype)
    results = case.results(case.forward())
    assert [result.dtype for result in results] == [dtype] * 4
    case.check(results)


def test_tiny_gradients_keep_their_precision(device, grouped):
    case = Case(grouped)
    case.grad *= 1e-12
    case.check(case.results(case.forward()))


def test_autocast(device, grouped):
    case = Case(grouped)
    with torch.autocast(device, torch.bfloat16):
        y = case.forward()
    assert y.dtype == torch.bfloat16
    results = case.results(y)
    case.check(results)
    assert (results[2] != results[2].bfloat16()).any(), "the weight gradient went through BF16"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, grouped, reentrant):
    case = Case(grouped)
    with torch.autocast(device, torch.bfloat16):
        plain, recomputed = (
            case.forward(),
            checkpoint(case.forward, case.x, use_reentrant=reentrant),
        )
    for actual, expected in zip(case.results(recomputed)[:3], case.results(plain), strict=False):
        assert_same(actual, expected)


def test_gradients_accumulate(device, grouped):
    case = Case(grouped)
    inputs = torch.randn(2, *case.x.shape)
    separate = [case.results(case.forward(x))[2] for x in inputs]
    case.layer.zero_grad()
    for x in inputs:
        case.forward(x).backward(case.grad)
    assert_same(case.layer.weight.grad, sum(separate))


def test_only_fp8_is_saved(device, grouped):
    case, saved = Case(grouped, 256, 384), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        case.forward()
    assert [tensor.dtype for tensor in saved if tensor.numel() > 4096] == [E4M3, E4M3]


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:])
def test_any_subset_of_gradients(device, grouped, wanted):
    case = Case(grouped)
    for leaf, flag in zip((case.x, *case.layer.parameters()), wanted, strict=True):
        leaf.requires_grad_(flag)
    results = case.results(case.forward())
    assert tuple(result is not None for result in results[1:]) == wanted
    case.check(results)


@pytest.mark.parametrize(
    ("x_grad", "weight_grad", "quantizers", "products"),
    [
        (True, True, ["quantize_with_transpose"] * 2 + ["quantize_gradient direct transposed"], 3),
        (True, False, ["quantize_with_transpose", "quantize", "quantize_gradient direct"], 2),
        (False, True, ["quantize", "quantize_with_transpose", "quantize_gradient transposed"], 2),
        (False, False, ["quantize", "quantize", "quantize_gradient"], 1),
    ],
)
def test_no_needless_work(device, calls, x_grad, weight_grad, quantizers, products):
    case = Case(grouped=False)
    case.x.requires_grad_(x_grad)
    case.layer.weight.requires_grad_(weight_grad)
    case.results(case.forward())
    assert [name for name in calls if name != "gemm"] == quantizers
    assert calls.count("gemm") == products


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_transposed_without_grad(device, calls, mode):
    case = Case(grouped=False)
    with mode():
        y = case.forward()
    assert calls == ["quantize", "gemm"]  # which quantizes the input itself
    assert_same(y, case.forward())


@pytest.mark.parametrize("shape", [(), (2, 3), (0,), (2, 0)])
def test_leading_axes(device, shape):
    layer, x = nn.Linear(40, 24), torch.randn(*shape, 40, requires_grad=True)
    y = layer(x)
    assert_same(y, layer(x.reshape(-1, 40)).reshape(*shape, 24))
    y.relu_().sum().backward()
    assert x.grad.shape == x.shape
    assert layer.weight.grad.any() == (x.numel() > 0)


@pytest.mark.parametrize("rows", [0, 5])
def test_every_group_empty(device, rows):
    layer, x = nn.GroupedLinear(3, 40, 24, bias=True), torch.randn(rows, 40, requires_grad=True)
    y = layer(x, int32([0, 0, 0]))
    y.sum().backward()
    assert y.shape == (rows, 24)
    assert not any(part.any() for part in (y, x.grad, layer.weight.grad, layer.bias.grad))


def test_rows_past_the_last_group_are_ignored(device):
    case = Case(grouped=True)
    expected = case.results(case.forward())
    case.x = torch.cat([case.x.detach(), torch.full((9, 200), torch.nan)]).requires_grad_()
    case.grad = torch.cat([case.grad, torch.full((9, 136), torch.nan)])
    y, x_grad, weight_grad, bias_grad = case.results(case.forward())
    assert not y[-9:].any()
    assert not x_grad[-9:].any()
    for actual, wanted in zip((y[:-9], x_grad[:-9], weight_grad, bias_grad), expected, strict=True):
        assert decibels(actual, wanted) > 100


def test_the_host_never_waits(gpu):
    case = Case(grouped=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = case.results(case.forward())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    case.check(results)


def test_weights_are_never_stale(device):
    layer, x = nn.Linear(40, 24, bias=False).eval(), torch.randn(3, 40)
    with torch.no_grad():
        before = layer(x)
        layer.weight.data.mul_(2)  # leaves the version counter alone
        assert_same(layer(x), 2 * before)


def test_second_derivatives_are_refused(device, grouped):
    case = Case(grouped)
    # As in a gradient penalty, the output's gradient is a constant.
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(case.forward().sum(), case.x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hvp(lambda x: case.forward(x).square().sum(), case.x, case.x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_second_derivatives_are_refused_when_compiled(device, backend):
    torch.compiler.reset()
    layer, x = nn.Linear(40, 24), torch.randn(3, 40, requires_grad=True)
    y = torch.compile(layer, backend=backend, fullgraph=True)(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_starts_like_torch(device):
    torch.manual_seed(1)
    expected = torch.nn.Linear(40, 24)
    torch.manual_seed(1)
    torch.testing.assert_close(nn.Linear(40, 24).state_dict(), expected.state_dict())


def test_inference_holds_fp8_only(device, grouped):
    master, case = Case(grouped), Case(grouped, trainable=False)
    case.layer.load_state_dict(master.layer.state_dict())
    types = {name: tensor.dtype for name, tensor in case.layer.state_dict().items()}
    assert types == {"weight": E4M3, "weight_scale_inv": torch.float32, "bias": torch.float32}
    assert_same(case.forward(), master.forward(case.x))
    results = case.results(case.forward())
    assert results[1] is not None
    case.check(results)


def stored(scales_dtype):
    data, scales = oracle.quantize(torch.randn(136, 200), 128, power_of_two=True)
    if scales_dtype == torch.uint8:
        return {"weight": data, "weight_scale_inv": scales.to(E8M0).view(torch.uint8)}, scales
    return {"weight": data, "weight_scale_inv": scales.to(scales_dtype)}, scales


@pytest.mark.parametrize("scales_dtype", [torch.float32, torch.bfloat16, E8M0, torch.uint8])
@pytest.mark.parametrize("assign", [False, True])
def test_loads_any_type_of_scales(device, scales_dtype, assign):
    state, scales = stored(scales_dtype)
    layer = nn.Linear(200, 136, False, "meta" if assign else None, trainable=False)
    layer.load_state_dict(state, assign=assign)
    saved = layer.state_dict()["weight_scale_inv"]
    assert saved.dtype == (E8M0 if scales_dtype.itemsize == 1 else torch.float32)
    x = torch.randn(5, 200, requires_grad=True)
    y, weight = layer(x), oracle.values((state["weight"], scales))
    assert decibels(y, oracle.values(oracle.quantize(x.detach())) @ weight.T) > 55
    y.sum().backward()
    assert decibels(x.grad, weight.sum(0).expand(5, -1)) > 55


def test_a_trainable_layer_loads_fp8(device):
    (state, scales), layer = stored(E8M0), nn.Linear(200, 136, bias=False)
    layer.load_state_dict(state)
    assert_same(layer.weight, oracle.values((state["weight"], scales)))


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.bfloat16(),
        lambda model: model.to("cpu", torch.float16),
        lambda model: model.type(torch.float16),
    ],
)
def test_casts_leave_fp8_alone(device, cast):
    layer = nn.Linear(200, 136, trainable=False)
    before = copy.deepcopy(layer)
    cast(torch.nn.Sequential(layer))
    assert layer.weight.dtype == layer.bias.dtype != torch.float32
    for after, expected in zip(held(layer), held(before), strict=True):
        assert (after.dtype, after.device) == (expected.dtype, layer.bias.device)
        assert_same(after.cpu(), expected.cpu())


def test_materialises_from_the_meta_device(device):
    layer = nn.Linear(200, 136, device="meta", trainable=False).to_empty(device=device)
    layer.reset_parameters()
    assert not layer.trainable
    assert 0.4 < layer(torch.randn(50, 200)).std() < 0.8


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("weight_scale_inv"), "no weight_scale_inv"),
        (lambda state: state.update(weight=state["weight"].float()), "torch.float32; it must"),
        (lambda state: state.update(weight_scale_inv=torch.ones(136, 2)), r"must be \[2, 2\]"),
    ],
)
def test_bad_state_is_refused(device, trainable, edit, message):
    state, _ = stored(torch.float32)
    edit(state)
    with pytest.raises(ValueError, match=message):
        nn.Linear(200, 136, bias=False, trainable=trainable).load_state_dict(state, strict=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Linear(8, 4)(torch.ones(2, 4)), r"\[2, 4\].*in_features = 8"),
        (lambda: nn.Linear(8, 4)(torch.ones(8).double()), "float64; cast it"),
        (lambda: nn.Linear(8, 4, device="meta")(torch.ones(8)), "weight is on meta"),
        (lambda: nn.Linear(8, 4, dtype=E4M3), "trainable=False"),
        (lambda: nn.GroupedLinear(2, 8, 4)(torch.ones(1, 2, 8), int32([1, 2])), "flatten"),
        (lambda: nn.GroupedLinear(2, 8, 4)(torch.ones(2, 8), int32([2])), r"int32 \[2\]"),
        (lambda: nn.GroupedLinear(2, 8, 4)(torch.ones(2, 8), torch.tensor([1, 2])), "int64"),
        (lambda: nn.GroupedLinear(2, 8, 4)(torch.ones(2, 8), None), "must be a tensor"),
    ],
)
def test_errors(device, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("trainable", [False, True])
def test_compiles_to_one_graph_for_any_number_of_tokens(device, grouped, trainable):
    torch.compiler.reset()
    case = Case(grouped, trainable=trainable)
    compiled = torch.compile(case.layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (300, 141):
        case.x, case.grad = case.x.detach()[:tokens].requires_grad_(), case.grad[:tokens]
        routing = [ends.clamp(max=tokens) for ends in case.routing]
        expected = case.results(case.layer(case.x, *routing))
        torch.testing.assert_close(case.results(compiled(case.x, *routing)), expected)


@pytest.mark.parametrize("trainable", [False, True])
def test_several_layers_compile_to_one_graph(device, trainable):
    torch.compiler.reset()
    model = torch.nn.Sequential(*(nn.Linear(64, 64, trainable=trainable) for _ in range(2)))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(5, 64, requires_grad=True)
    grads = (torch.autograd.grad(call(x).square().sum(), x) for call in (compiled, model))
    torch.testing.assert_close(*grads)


def test_tiny_inputs_keep_their_precision(device):
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(5, 64) * 1e-12
    with torch.no_grad():
        expected = layer(x)
    assert decibels(expected, x.double() @ layer.weight.double().T) >= 25
    assert_same(layer(x).detach(), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize(
    "trace", [lambda layer, x: make_fx(layer)(x), torch.jit.trace], ids=["make_fx", "jit"]
)
def test_tracers_record_the_product(device, trainable, mode, trace):
    layer, (example, x) = nn.Linear(128, 128, trainable=trainable), torch.randn(2, 5, 128)
    with mode():
        traced = trace(layer, example)
        assert "gemm" in str(traced.graph)
        assert_same(traced(x), layer(x))
