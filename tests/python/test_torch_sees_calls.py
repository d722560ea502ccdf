"""Tracers, modes, tensor subclasses and autograd see every call, whichever tensor concerns them."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import octile
from oracle import E4M3, product
from support import assert_same, per_block, per_row
from test_torch_ops import CASES, OpCalls, assert_all_same, copied

WRITING = [case for case, (op, *_) in CASES.items() if op.endswith("_out")]
NO_GRADIENT = "have no gradient. To train, use the layers in octile.nn"


def flat_case(case):
    """A function of a flat list of tensors, and two such lists."""
    _, function, make_arguments = CASES[case]
    (first, structure), (second, _) = (tree_flatten(make_arguments(7)) for _ in range(2))
    detached = [[tensor.detach() for tensor in tensors] for tensors in (first, second)]
    return lambda *flat: tuple(tree_leaves(function(*tree_unflatten(flat, structure)))), *detached


def replaced(tensors, position, change):
    return [change(each) if at == position else each for at, each in enumerate(copied(tensors))]


TRACERS = {
    "make_fx": lambda function, example: make_fx(function)(*example),
    "pre_dispatch": lambda function, example: make_fx(function, pre_dispatch=True)(*example),
    "jit": lambda function, example: torch.jit.trace(function, tuple(example), check_trace=False),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("case", CASES)
def test_a_traced_function_does_the_work(device, case, tracer):
    function, example, other = flat_case(case)
    if (case, tracer) == ("list with out", "jit"):
        with pytest.raises(RuntimeError, match="drops a call that writes to a list"):
            TRACERS[tracer](function, example)
        return
    traced = TRACERS[tracer](function, example)
    assert_all_same(traced(*copied(other)), function(*copied(other)))


class Names(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


def test_a_function_mode_sees_the_op(device):
    a, b = per_row(4, 128), per_block(8, 128)
    with Names() as names:
        result = octile.gemm(a, b)
    assert "octile.gemm.default" in names.seen
    assert_same(result, product(a, b))


def test_plain_calls_spare_the_dispatcher(device):
    a, b = per_row(4, 128), per_block(8, 128)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        octile.gemm(a, b, out=octile.gemm(a, b))
        with OpCalls():
            octile.dequantize(a)
    names = {event.name for event in profile.events() if event.name.startswith("octile")}
    assert names == {"octile::dequantize"}


class Marked(torch.Tensor):
    """As most subclasses, it passes its type on to results."""


@pytest.mark.parametrize("case", CASES)
def test_a_subclass_in_each_position(device, case):
    function, tensors, _ = flat_case(case)
    expected = function(*copied(tensors))
    for position in range(len(tensors)):
        results = function(*replaced(tensors, position, lambda each: each.as_subclass(Marked)))
        assert case in WRITING or all(type(result) is Marked for result in results)
        assert_all_same([result.as_subclass(torch.Tensor) for result in results], expected)


@pytest.mark.parametrize("case", [case for case in CASES if case not in WRITING])
def test_a_wrapper_without_memory_in_each_position(device, case):
    function, tensors, others = flat_case(case)
    for position, other in enumerate(others):
        pair = TwoTensor(tensors[position], other)
        results = function(*replaced(tensors, position, lambda _, pair=pair: pair))
        for side in ("a", "b"):
            expected = function(*replaced(tensors, position, lambda _: getattr(pair, side)))  # noqa: B023
            assert_all_same([getattr(result, side) for result in results], expected)


@pytest.mark.parametrize("case", CASES)
def test_the_negative_bit_in_each_position(device, case):
    function, tensors, _ = flat_case(case)
    expected = function(*copied(tensors))
    for position, tensor in enumerate(tensors):
        if tensor.itemsize > 1:
            results = function(*replaced(tensors, position, lambda each: torch._neg_view(-each)))
            assert_all_same(results, expected)


@pytest.mark.parametrize("case", CASES)
def test_meta_tensors_get_shapes_and_types(case):
    function, tensors, _ = flat_case(case)
    results = function(*(tensor.to("meta") for tensor in tensors))
    described = [
        [(each.shape, each.stride(), each.dtype) for each in group]
        for group in (results, function(*tensors))
    ]
    assert described[0] == described[1]


def writers():
    """For each operation, a call that writes the tensors that it is given."""
    x, ids, mix = torch.randn(4, 128), torch.zeros(4, 1).int(), torch.ones(4, 1)
    a, experts, ends = per_row(4, 128), per_block(1, 128, 128), torch.tensor([4]).int()
    calls = [
        (octile.gemm, (a, a), {}),
        (octile.gemm, (a, a), {"gate": octile.Gate(), "out_dtype": octile.Quantized}),
        (octile.grouped_gemm, (a, experts), {"offsets": ends}),
        (octile.grouped_wgrad, (a, a), {"offsets": ends}),
        (octile.gemm_list, ([a], [a]), {}),
        (lambda *both, **out: octile.GemmList(*both, **out).run(), ([a], [a]), {}),
        (octile.moe, (x, per_block(1, 256, 128), experts, ids, mix), {}),
        (octile.moe_choose, (x, 2), {}),
        (octile.moe_sort, (ids, 1), {}),
        (octile.moe_route, (x, ids, 1), {}),
        (octile.moe_combine, (x, ids, mix), {}),
        (octile.quantize, (x,), {}),
        (octile.quantize_transposed, (x,), {}),
        (octile.quantize_with_transpose, (x,), {}),
        (octile.dequantize, (a,), {}),
    ]
    for function, arguments, options in calls:
        yield function, arguments, {**options, "out": function(*arguments, **options)}


@pytest.mark.parametrize(
    "context", [torch.enable_grad, torch.no_grad, torch.inference_mode, OpCalls]
)
def test_writing_a_saved_tensor_spoils_the_backward_pass(device, context):
    for function, arguments, options in writers():
        outputs = tree_leaves(options["out"])
        versions = [out._version for out in outputs]
        weight = torch.ones((), requires_grad=True)
        losses = [(out * weight).sum() for out in outputs if out.dtype != E4M3]
        with context():
            function(*arguments, **options)
        assert all(out._version > old for out, old in zip(outputs, versions, strict=True))
        for loss in losses:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.parametrize("case", CASES)
def test_a_backward_pass_through_a_result_fails(device, case):
    function, tensors, _ = flat_case(case)
    expected = function(*copied(tensors))
    outputs = len(expected) if case in WRITING else 0
    for position, tensor in enumerate(tensors[: len(tensors) - outputs]):
        if not tensor.is_floating_point():
            continue
        results = function(*replaced(tensors, position, torch.Tensor.requires_grad_))
        assert_all_same([result.detach() for result in results], expected)
        for result in filter(torch.is_floating_point, results):
            with pytest.raises(RuntimeError, match=NO_GRADIENT):
                result.float().sum().backward()


def residual(x, w):
    tokens = octile.quantize(x)
    return x + octile.gemm(tokens, w) + octile.gemm(tokens, w, out=torch.empty_like(x))


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_a_residual_does_not_hide_the_missing_gradient(device, backend):
    x, w = torch.randn(4, 128, requires_grad=True), per_block(128, 128)
    run = torch.compile(residual, fullgraph=True, backend=backend) if backend else residual
    result = run(x, w)
    assert_same(result.detach(), residual(x.detach(), w))
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        result.sum().backward()
    (run(x, w).detach() * x).sum().backward()
    assert_same(x.grad, result.detach())


def test_other_derivatives_fail_at_once(device):
    x, w = torch.randn(4, 128), per_block(128, 128)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=NO_GRADIENT):
        residual(forward_ad.make_dual(x, x), w)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        torch.func.grad(lambda x: residual(x, w).sum())(x)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        torch.func.jvp(lambda x: residual(x, w), (x,), (x,))


def test_a_parameter_is_written_only_without_gradients(device):
    a, out = per_row(4, 128), torch.nn.Parameter(torch.zeros(4, 4))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        octile.gemm(a, a, out=out)
    assert not out.any()
    with torch.no_grad():
        octile.gemm(a, a, out=out)
    assert_same(out.detach(), product(a, a))


def test_a_prepared_list_is_seen_too(device):
    a = per_row(4, 128)
    prepared = octile.GemmList([a], [a])
    with OpCalls() as seen:
        [result] = prepared.run()
    assert [op for op, _ in seen.calls] == [torch.ops.octile.gemm_list_out.default]
    assert_same(result, product(a, a))


@pytest.mark.parametrize("case", CASES)
def test_a_meta_tensor_among_others_is_refused(device, case):
    function, tensors, _ = flat_case(case)
    for position in range(len(tensors) if len(tensors) > 1 else 0):
        with pytest.raises(ValueError, match=r"is on \S+ but .* move them to one device"):
            function(*replaced(tensors, position, lambda tensor: tensor.to("meta")))


def test_an_array_among_tensors_is_refused_where_torch_must_see_the_call():
    x, b, bias = torch.randn(4, 128), per_block(8, 128), torch.ones(8)

    def multiply(x):
        return octile.gemm(octile.quantize(x), b, bias.numpy())

    assert_same(multiply(x), octile.gemm(octile.quantize(x), b, bias))
    with pytest.raises(TypeError, match=r"^gemm: bias is a numpy array"):
        make_fx(multiply)(x)
    with pytest.raises(TypeError, match=r"^gemm: bias is a numpy array"):
        multiply(x.requires_grad_())


def test_a_sparse_tensor_is_refused_by_name():
    with pytest.raises(TypeError, match=r"^quantize: x is sparse"):
        octile.quantize(torch.eye(128).to_sparse())


def test_lists_that_are_written_compile_whole(device):
    a, b = [per_row(4, 128)], [per_block(8, 128)]
    out = [torch.empty(4, 8)]
    prepared = octile.GemmList(a, b, out=out)
    for function in (lambda: octile.gemm_list(a, b, out=out), prepared.run):
        out[0].zero_()
        torch.compile(function, fullgraph=True, backend="aot_eager")()
        assert_same(out[0], product(a[0], b[0]))
