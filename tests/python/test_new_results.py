"""Whatever a call allocates and does not compute is zeros, and never an earlier tensor's values."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import octile
from cases.random_case import random_case
from octile._runtime import planner
from support import assert_same, int32, one_plan_of_each_kind, per_block, per_row


@pytest.fixture(autouse=True)
def _new_memory_is_stale(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def stale(tensor, *args, **kwargs):
        result = new_empty(tensor, *args, **kwargs)
        result.untyped_storage().fill_(0x7B)
        return result

    monkeypatch.setattr(torch.Tensor, "new_empty", stale)


def assert_as_if_written_over_zeros(function, note="", **arguments):
    """Other tests hold the calls with `out` to the oracle."""
    results = function(**arguments)
    zeros = tree_map_only(torch.Tensor, torch.zeros_like, results)
    function(**arguments, out=zeros)
    for actual, expected in zip(tree_leaves(results), tree_leaves(zeros), strict=True):
        assert_same(actual, expected, note)


@pytest.mark.sanitizer
@pytest.mark.parametrize("first_seed", [0, 100])
def test_random_cases(back_end, first_seed):
    for seed in range(first_seed, first_seed + 100):
        case = random_case(seed)
        arguments = case.bound_to(case.image.to(back_end, copy=True)).keywords
        out = arguments.pop("out")
        arguments.pop("accumulate", None)
        if "b" in arguments and isinstance(out, tuple):
            arguments["out_dtype"] = octile.Quantized
        elif isinstance(out, torch.Tensor):
            arguments["out_dtype"] = out.dtype
        assert_as_if_written_over_zeros(case.function, str(case), **arguments)


ROUTINGS = {
    "a tail": {"offsets": [3, 70]},
    "gaps": {"offsets": [3, 170], "alignment": 128},
    "no rows at all": {"offsets": [0, 0]},
    "bad offsets": {"offsets": [90, -7]},
    "padding": {"indices": [-1] * 9 + [0] * 90 + [-1, 7] * 40 + [1] * 20 + [-1] * 101},
    "only padding": {"indices": [-1] * 300},
    "counts": {"counts": [0, 131]},
}


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_plan(device, routing, gated):
    options = {
        name: int32(v) if isinstance(v, list) else v for name, v in ROUTINGS[routing].items()
    }
    if gated:
        options |= {"gate": octile.Gate(), "out_dtype": octile.Quantized}
    a = per_row(2, 150, 128) if routing == "counts" else per_row(300, 128)
    arguments = {"a": a, "b": per_block(2, 300, 128), **options}
    plans = one_plan_of_each_kind(lambda: octile.grouped_gemm(**arguments))
    for plan in plans if device == "cuda" else plans[:2]:  # the CPU zeroes alike under all
        with planner.forced(plan):
            assert_as_if_written_over_zeros(octile.grouped_gemm, repr(plan), **arguments)


@pytest.mark.parametrize("routing", ["offsets", "indices"])
def test_no_experts_at_all(device, routing):
    values = int32([] if routing == "offsets" else [0] * 5)
    result = octile.grouped_gemm(per_row(5, 128), per_block(0, 40, 128), **{routing: values})
    assert_same(result, torch.zeros(5, 40))


def test_gaps_between_heads(device):
    result = octile.gemm(per_row(3, 128), per_block(16, 128), head_splits=(2, 3, 6))
    assert_same(result.view(3, 2, 11)[..., 2:5], torch.zeros(3, 2, 3))


@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
def test_rows_past_a_count(device, block):
    x, counts = torch.randn(3, 300, 200), int32([300, 0, 130])
    assert_as_if_written_over_zeros(octile.quantize, x=x, block=block, counts=counts)


@pytest.mark.parametrize("ends", [[], [0], [5, 5, 130], [300], list(range(290)) * 3])
def test_what_lies_past_the_last_group(device, ends):
    x = torch.randn(300, 200)
    assert_as_if_written_over_zeros(octile.quantize_with_transpose, x=x, offsets=int32(ends))
    assert_as_if_written_over_zeros(octile.quantize_gradient, grad=x, offsets=int32(ends))
    grad, sums = torch.randn(300, 256), torch.randn(300, 512)
    assert_as_if_written_over_zeros(octile.gate_backward, grad=grad, x=sums, offsets=int32(ends))


@pytest.mark.parametrize("tokens", [5, 400])  # sorted by the same kernel, or by one before it
@pytest.mark.parametrize("experts", [0, 3])
def test_the_rows_of_dropped_choices(device, tokens, experts):
    x, ids = torch.randn(tokens, 2100), torch.randint(-1, 5, (tokens, 3))
    assert_as_if_written_over_zeros(octile.moe_route, x=x, topk_ids=ids, num_experts=experts)
