"""The DeepGEMM layer's settings."""

import numpy as np
import pytest
import torch

from deep_gemm_support import PRODUCTS
from driver import copy_early
from octile._runtime import planner
from octile.compat import deep_gemm
from octile.compat.deep_gemm import _settings
from oracle import product
from support import assert_same, integers, per_block, per_row
from test_torch_ops import OpCalls

pytestmark = pytest.mark.usefixtures("fresh_deep_gemm")


def test_a_row_keeps_its_bits_whatever_the_batch(device):
    x = deep_gemm.per_token_cast_to_fp8(torch.randn(300, 4096), False)
    w = deep_gemm.per_block_cast_to_fp8(torch.randn(128, 4096), False)

    def first_row(m):
        d = torch.empty(m, 128)
        deep_gemm.fp8_gemm_nt((x[0][:m], x[1][:m]), w, d)
        assert planner.last_plan().k_splits == 1
        return d[0]

    for m in (31, 33, 300):
        assert_same(first_row(m), first_row(1))


def test_num_sms_limits_the_launch(device):
    a, b, d = per_row(512, 128), per_block(1024, 128), torch.empty(512, 1024)
    everything = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(3)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert deep_gemm.get_num_sms() == 3
    assert planner.last_plan().clusters <= 6  # Small tiles run two to an SM.
    deep_gemm.set_num_sms(0)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert planner.last_plan().clusters > 6
    assert deep_gemm.get_num_sms() == everything


def test_compile_mode_writes_nothing(device):
    a, b, d = per_row(2, 128), per_block(8, 128), torch.full((2, 8), torch.nan)
    before = deep_gemm.get_compile_mode()
    deep_gemm.set_compile_mode(1)
    deep_gemm.fp8_gemm_nt(a, b, d, torch.ones(2, 8))
    assert d.isnan().all()
    deep_gemm.set_compile_mode(before)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert_same(d, product(a, b))


@pytest.mark.parametrize("case", PRODUCTS)
def test_compile_mode_holds_for_every_product(device, case):
    function, make_arguments = PRODUCTS[case]
    arguments = make_arguments(7)
    deep_gemm.set_compile_mode(1)
    function(*arguments)
    assert not arguments[2].any()


def test_deterministic_algorithms_overrule_the_variable(device, monkeypatch):
    monkeypatch.setattr(_settings, "_ALWAYS_BATCH_INVARIANT", False)
    a, b, d = per_row(1, 16384), per_block(128, 16384), torch.empty(1, 128)
    assert not deep_gemm.get_deterministic_algorithms()
    for enabled in (True, False):
        deep_gemm.use_deterministic_algorithms(enabled=enabled)
        deep_gemm.fp8_gemm_nt(a, b, d)
        assert deep_gemm.get_deterministic_algorithms() == enabled
        assert (planner.last_plan().k_splits == 1) == enabled


@pytest.mark.parametrize("case", PRODUCTS)
def test_only_weight_gradients_drop_batch_invariance(device, case):
    function, make_arguments = PRODUCTS[case]
    function(*make_arguments(7))
    request, _ = planner.last_request()
    adds_to_floats = request.output_bytes == 8 and request.weight_scales == 1
    assert request.batch_invariant != (request.grouping == planner.K_OFFSETS or adds_to_floats)


@pytest.mark.parametrize("gran_k", [128, 32])
@pytest.mark.parametrize("kind", ["token", "block", "channel"])
def test_pdl_reaches_the_casts(device, kind, gran_k):
    for enable in (False, True):
        deep_gemm.set_pdl(enable)
        with OpCalls() as seen:
            getattr(deep_gemm, f"per_{kind}_cast_to_fp8")(torch.ones(4, 128), False, gran_k)
        [(op, values)] = seen.calls
        names = [argument.name for argument in op._schema.arguments]
        assert values[names.index("pdl")] == deep_gemm.get_pdl() == enable


@pytest.mark.parametrize("enable", [False, True])
def test_pdl_reaches_the_products(gpu, enable):
    a, b = per_row(1, 2**17), (integers(8, 2**17), torch.ones(1, 2**10))
    d, seen = torch.empty(1, 8), torch.empty(20, 8)
    deep_gemm.set_pdl(enable)
    deep_gemm.fp8_gemm_nt(a, b, d)
    plan = planner.last_plan()._replace(handover_blocks=2**10)  # hands over at its first block
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), planner.forced(plan):
        for attempt in seen:
            d.fill_(torch.nan)
            torch.cuda._sleep(2_000_000)  # so that both launches are queued
            deep_gemm.fp8_gemm_nt(a, b, d)
            copy_early(attempt, d)
    torch.cuda.synchronize()
    assert seen.isnan().any() == enable


def test_numpy_integers_as_settings(device):
    function, make_arguments = PRODUCTS["contiguous"]
    a, b, d, ids = make_arguments(7)
    deep_gemm.set_num_sms(np.int16(100))
    deep_gemm.set_mk_alignment_for_contiguous_layout(np.int16(128))
    function(a, b, d, ids)
    assert_same(d, product(a, b)[2])


def test_keywords_of_each_release():
    deep_gemm.set_pdl(new_enable_pdl=False)
    assert not deep_gemm.get_pdl()
    deep_gemm.set_pdl(enable=True)
    assert deep_gemm.get_pdl()
    for keyword, value in (("value", 64), ("new_value", 2**31 - 1)):
        deep_gemm.set_mk_alignment_for_contiguous_layout(**{keyword: value})
        assert deep_gemm.get_mk_alignment_for_contiguous_layout() == value
    theoretical = deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout
    assert theoretical() == theoretical(expected_m=16, num_groups=8) == 128


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("num_sms", -1),
        ("num_sms", 2**16),
        ("num_sms", 1.5),
        ("mk_alignment_for_contiguous_layout", 0),
        ("compile_mode", 2),
        ("tc_util", 101),
    ],
)
def test_a_bad_value_changes_nothing(setting, value):
    before = getattr(deep_gemm, f"get_{setting}")()
    with pytest.raises(ValueError, match=f"^set_{setting}: .* is {value}; it must be an integer"):
        getattr(deep_gemm, f"set_{setting}")(value)
    assert getattr(deep_gemm, f"get_{setting}")() == before
