"""The DeepGEMM layer under torch.compile, tracers, tensor subclasses and autograd."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from deep_gemm_support import PRODUCTS, dense
from octile._runtime import planner
from octile.compat import deep_gemm
from oracle import product
from support import assert_same, per_block, per_row
from test_torch_ops import OpCalls, assert_all_same, copied
from test_torch_sees_calls import NO_GRADIENT, TRACERS, Marked, replaced

pytestmark = pytest.mark.usefixtures("fresh_deep_gemm")


def flat_case(case, m=7):
    """A function of a flat list of tensors that returns `d`, and such a list."""
    function, make_arguments = PRODUCTS[case]
    tensors, structure = tree_flatten(make_arguments(m))

    def run(*flat):
        arguments = tree_unflatten(flat, structure)
        assert function(*arguments) is None
        return arguments[2]

    return run, tensors


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_product_compiles_whole_with_dynamic_m(device, case):
    function, make_arguments = PRODUCTS[case]
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for m in (7, 33, 150):
        actual = make_arguments(m)
        expected = copied(actual)
        with torch.compiler.set_stance("default" if m == 7 else "fail_on_recompile"):
            compiled(*actual)
        function(*expected)
        assert expected[2].any()
        assert_all_same(actual, expected)


def helpers(x):
    data, scales = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False)
    packed = deep_gemm.per_token_cast_to_fp8(x, True, 32, use_packed_ue8m0=True)
    weights = deep_gemm.per_block_cast_to_fp8(x, True)
    by_column = deep_gemm.transform_sf_into_required_layout(scales, *x.shape, (1, 128))
    d = x.new_empty(len(x), len(x))
    deep_gemm.fp8_gemm_nt((data, by_column), weights, d)
    rows = deep_gemm.align(len(x), deep_gemm.get_mk_alignment_for_contiguous_layout())
    return (
        d,
        packed,
        deep_gemm.cast_back_from_fp8(*packed, 32, True),
        deep_gemm.per_channel_cast_to_fp8(x, False),
        deep_gemm.get_mn_major_tma_aligned_tensor(deep_gemm.ceil_to_ue8m0(scales)),
        x.new_ones(rows, deep_gemm.get_tma_aligned_size(len(x), 4)),
        x.new_ones(deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(len(x))),
    )


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_the_helpers_compile_whole(device, backend, dynamic):
    x = torch.randn(7, 300)
    actual = torch.compile(helpers, fullgraph=True, backend=backend, dynamic=dynamic)(x)
    expected = helpers(x)
    assert_all_same(actual, expected)
    assert actual[4].stride() == expected[4].stride() == (1, 8)


def test_a_compiled_product_follows_the_settings(device):
    a, b, d = per_row(512, 128), per_block(1024, 128), torch.zeros(512, 1024)
    compiled = torch.compile(deep_gemm.fp8_gemm_nt, fullgraph=True, backend="aot_eager")
    deep_gemm.set_compile_mode(1)
    compiled(a, b, d)
    assert not d.any()
    deep_gemm.set_compile_mode(0)
    deep_gemm.set_num_sms(3)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(a, b, d)
    assert planner.last_plan().clusters <= 6  # Small tiles run two to an SM.
    assert_same(d, product(a, b))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_setting_inside_a_graph(device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def on_three_sms(a, b, d):
        before = deep_gemm.get_num_sms()
        deep_gemm.set_num_sms(3)
        deep_gemm.fp8_gemm_nt(a, b, d)
        deep_gemm.set_num_sms(before)

    a, b, d = per_row(512, 128), per_block(1024, 128), torch.zeros(512, 1024)
    everything = deep_gemm.get_num_sms()
    on_three_sms(a, b, d)
    assert planner.last_plan().clusters <= 6
    assert deep_gemm.get_num_sms() == everything
    assert_same(d, product(a, b))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("case", PRODUCTS)
def test_a_traced_product_does_the_work(device, case, tracer):
    (function, example), (_, other) = flat_case(case), flat_case(case)
    traced = TRACERS[tracer](function, example)
    assert_same(traced(*copied(other)), function(*copied(other)))


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_subclass_or_a_negative_bit_in_each_position(device, case):
    function, tensors = flat_case(case)
    expected = function(*copied(tensors))
    for position, tensor in enumerate(tensors):
        result = function(*replaced(tensors, position, lambda each: each.as_subclass(Marked)))
        assert_same(result.as_subclass(torch.Tensor), expected)
        if tensor.itemsize > 1:
            result = function(*replaced(tensors, position, lambda each: torch._neg_view(-each)))
            assert_same(result, expected)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, OpCalls])
@pytest.mark.parametrize("case", PRODUCTS)
def test_writing_a_saved_tensor_spoils_the_backward_pass(device, case, context):
    function, make_arguments = PRODUCTS[case]
    arguments = make_arguments(7)
    loss = (arguments[2] * torch.ones((), requires_grad=True)).sum()
    with context():
        function(*arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_backward_pass_through_d_fails(device):
    x, (_, b, d) = torch.randn(7, 256, requires_grad=True), dense(7)
    deep_gemm.fp8_gemm_nt(deep_gemm.per_token_cast_to_fp8(x, False), b, d)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        (x.sum() + d.sum()).backward()
