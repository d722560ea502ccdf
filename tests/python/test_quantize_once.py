"""The scope inside which each weight is quantized once."""

import functools
import gc
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint as checkpointing

import octile
from octile import nn
from support import assert_same
from training_support import Step, assert_all_same, captured


@pytest.fixture
def quantized(monkeypatch):
    """Weak references to the results of each quantization of a weight."""
    results = []

    def spy(function, x, block=(1, 128), **options):
        result = function(x, block, **options)
        if block == (128, 128):
            results.append(weakref.ref(result[0][0] if type(result) is tuple else result[0]))
        return result

    for name in ("quantize", "quantize_with_transpose"):
        monkeypatch.setattr(octile, name, functools.partial(spy, getattr(octile, name)))
    return results


@pytest.mark.parametrize(
    ("kind", "matrices"),
    [("dense", 1), ("transposed", 1), ("grouped", 1), ("mlp", 2), ("experts", 2), ("ragged", 3)],
)
def test_each_weight_is_quantized_once_to_the_same_bits(device, quantized, kind, matrices):
    step = Step(kind, nn.Recipe(power_of_two=kind == "grouped"))
    with nn.quantize_weights_once():
        with torch.no_grad():
            first = step.forward()
        with nn.quantize_weights_once():
            step.results()
        results = step.results()
    assert len(quantized) == matrices
    assert not any(each() is not None for each in quantized), "the scope's memory is freed"
    assert_all_same([first, *results], [results[0], *step.results()])
    assert len(quantized) == 2 * matrices


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_shares_the_scope(device, quantized, reentrant):
    step = Step("dense")
    recomputed = functools.partial(checkpointing.checkpoint, step.layer, use_reentrant=reentrant)
    with nn.quantize_weights_once():
        results = step.results(recomputed)
    assert len(quantized) == 1
    assert_all_same(results, step.results())


def test_selective_checkpointing_sees_the_same_operations_twice(device):
    step = Step("dense")
    contexts = functools.partial(
        checkpointing.create_selective_checkpoint_contexts,
        [torch.ops.octile.quantize_with_transpose.default],
    )
    recomputed = functools.partial(
        checkpointing.checkpoint, step.layer, use_reentrant=False, context_fn=contexts
    )
    with nn.quantize_weights_once():
        results = step.results(recomputed)
    assert_all_same(results, step.results())


def test_the_backward_pass_may_follow_the_scope(device):
    step = Step("dense")
    with nn.quantize_weights_once():
        with torch.inference_mode():
            step.forward()
        y = step.forward()
    assert_same(torch.autograd.grad(y, step.x, step.grad)[0], step.results()[1])


WRITES = {
    "in-place": lambda layer: layer.weight.detach().neg_(),
    "foreach": lambda layer: torch._foreach_neg_([layer.weight.detach()]),
    "data": lambda layer: layer.weight.data.neg_(),
    "one-element": lambda layer: layer.weight.data[3, 5].fill_(2),
    "new-data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "new-parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight)),
    "load": lambda layer: layer.load_state_dict({"weight": -layer.weight}),
    "cast": lambda layer: layer.bfloat16(),
    "recipe": lambda layer: nn.convert(layer, trainable=True, recipe=nn.Recipe(True)),
    "sgd": lambda layer: torch.optim.SGD(layer.parameters(), 0.1).step(),
    "fused-adam": lambda layer: torch.optim.Adam(layer.parameters(), 0.1, fused=True).step(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_weight_that_changes_is_quantized_again(device, write):
    step = Step("dense")
    with nn.quantize_weights_once():
        before = step.results()
        WRITES[write](step.layer)
        after = step.results()
    assert not torch.equal(before[0], after[0])
    assert_all_same(after[:2], step.results()[:2])


def test_weights_in_one_buffer_do_not_hide_each_others_writes(device, quantized):
    buffer, x = torch.randn(2, 8, 8), torch.randn(3, 8)
    first, second = (nn.Linear(8, 8, bias=False) for _ in buffer)
    first.weight.data, second.weight.data = buffer
    with nn.quantize_weights_once():
        before = [layer(x) for layer in (first, second, first, second)]
        assert len(quantized) == 2
        buffer.neg_()
        assert_all_same([second(x), first(x)], [-before[1], -before[0]])


def test_watching_moves_no_memory(device):
    step = Step("dense")
    weight, address = step.layer.weight, step.layer.weight.data_ptr()
    with nn.quantize_weights_once():
        step.forward()
        weight.data.neg_()
        step.forward()
    assert not torch._C._is_cow_tensor(weight)
    assert weight.data_ptr() == address


def test_memory_that_cannot_be_watched_is_quantized_on_each_call():
    step = Step("dense")
    array = step.layer.weight.detach().numpy().copy()
    step.layer.weight.data = torch.from_numpy(array)
    with nn.quantize_weights_once():
        before = step.forward()
        array *= -1
        assert_same(step.forward(), -before)


def unrecorded_write(weight):
    """A function that doubles the weight through an address that it already has."""
    if weight.is_cuda:
        return captured(lambda: weight.data.mul_(2))[0].replay
    return functools.partial(weight.detach().numpy().__imul__, 2)


@pytest.mark.parametrize("steps", [False, True])
def test_an_unrecorded_write_raises_before_any_step(device, steps):
    step, reached = Step("dense"), []
    write = unrecorded_write(step.layer.weight)

    @nn.quantize_weights_once()
    def accumulate():
        step.results()
        write()
        step.results()
        if steps:
            reached.append(torch.optim.SGD(step.weights, 0.1).step())

    with pytest.raises(RuntimeError, match=r"shape \[140, 132\] was written"):
        accumulate()
    assert not reached
    step.check(step.results())


def test_an_error_ends_the_scope(device, quantized):
    step = Step("dense")
    with pytest.raises(ZeroDivisionError), nn.quantize_weights_once():
        step.forward(), 1 / 0
    step.forward(), step.forward()
    assert len(quantized) == 3


def test_a_nan_is_no_write(device):
    step = Step("dense")
    step.layer.weight.data[0, 0] = torch.nan
    with nn.quantize_weights_once():
        assert step.forward().isnan().any()


def test_a_layer_that_is_dropped_leaves_nothing(device, quantized):
    with nn.quantize_weights_once():
        Step("dense").results()
        gc.collect(1)
        assert quantized[0]() is None


@pytest.mark.parametrize("tracer", ["compile", "make_fx"])
def test_a_trace_keeps_no_weight(device, tracer):
    torch.compiler.reset()
    step = Step("dense")
    with nn.quantize_weights_once():
        before = step.forward()
        if tracer == "compile":
            traced = torch.compile(step.layer, backend="aot_eager", fullgraph=True)
        else:
            traced = make_fx(step.layer)(step.x)
        assert_same(step.forward(traced), before)
        step.layer.weight.data.neg_()
        assert_same(step.forward(traced), -before)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(step.forward(traced), -before)


def test_a_whole_scope_can_be_compiled(device):
    def forward(x):
        with nn.quantize_weights_once():
            return step.layer(x)

    torch.compiler.reset()
    step = Step("dense")
    compiled = torch.compile(forward, backend="eager", fullgraph=True)
    assert_all_same(step.results(compiled), step.results())


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


@torch.no_grad()
def test_fused_inference_shares_the_scope(device, quantized):
    mlp, x = nn.convert(Mlp(), trainable=True).eval(), torch.randn(3, 8)
    assert mlp._gated_mlp is not None
    with nn.quantize_weights_once():
        outputs = [mlp(x), mlp(x)]
    assert len(quantized) == 3
    assert_all_same(outputs, [mlp(x)] * 2)


def test_a_graph_keeps_no_weight(gpu):
    step = Step("dense")
    with nn.quantize_weights_once():
        graph, results = captured(step.results)
    step.layer.weight.data.neg_()
    graph.replay()
    assert_all_same(results, step.results())


def test_a_whole_scope_can_be_captured(gpu):
    step = Step("grouped")
    graph, results = captured(nn.quantize_weights_once()(step.results))
    step.layer.weight.data.neg_()
    graph.replay()
    assert_all_same(results, step.results())


def test_another_stream_quantizes_for_itself(gpu, quantized):
    step, stream = Step("dense"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with nn.quantize_weights_once(), torch.no_grad():
        first = step.forward()
        with torch.cuda.stream(stream):
            second = step.forward()
    torch.cuda.synchronize()
    assert len(quantized) == 2
    assert_same(second, first)
