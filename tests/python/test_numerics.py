"""Accuracy on real-valued data, and the same bits every time."""

import functools

import pytest
import torch

import octile
from octile._runtime import planner
from oracle import product
from support import assert_same, int32, one_plan_of_each_kind, rows_of


def operands(m, n, k, draw=torch.randn):
    return octile.quantize(draw(m, k)), octile.quantize(draw(n, k), (128, 128))


def relative_error(a, b):
    exact = product(a, b)
    return ((octile.gemm(a, b, out_dtype=torch.float32) - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("m", [16, 512])
def test_error_on_normal_data(device, m):
    assert relative_error(*operands(m, 512, 7168)) <= 1.5e-4


@pytest.mark.parametrize("m", [16, 256])
def test_error_on_positive_data(device, m):
    assert relative_error(*operands(m, 256, 16384, torch.rand)) < 1e-3


@pytest.mark.parametrize(("exponents", "error"), [((-60, 60), 2**-19), ((-126, -112), 2**-8)])
def test_every_kernel_multiplies_scales_for_each_row_accurately(device, exponents, error):
    """With dot products of 1, the output shows the products of the scales."""
    data = torch.zeros(300, 128)
    data[:, 0] = 1
    data = data.to(torch.float8_e4m3fn)
    a = (data, torch.empty(300, 1).uniform_(*exponents).exp2())
    b = (data, torch.empty(300, 1).uniform_(0, 60).exp2())
    for left, right in ((a, b), (b, a)):
        run = functools.partial(octile.gemm, left, right, out_dtype=torch.float32)
        for plan in one_plan_of_each_kind(run):
            with planner.forced(plan):
                assert (run() / product(left, right) - 1).abs().max() < error, repr(plan)


def test_a_row_has_the_same_bits_in_any_batch(device):
    a, b = operands(4096, 384, 2048)
    experts = tuple(torch.stack([part, part]) for part in b)
    options = {"out_dtype": torch.float32, "batch_invariant": True}
    expected = octile.gemm(rows_of(a, slice(-1, None)), b, **options)[0]
    for m in (1, 31, 33, 128, 4096):
        rows = rows_of(a, slice(-m, None))
        for num_sms in (None, 7):
            assert_same(octile.gemm(rows, b, num_sms=num_sms, **options)[-1], expected)
        grouped = octile.grouped_gemm(rows, experts, offsets=int32([m // 3, m]), **options)
        assert_same(grouped[-1], expected)
        assert_same(octile.gemm_list([rows], [b], **options)[0][-1], expected)


@pytest.mark.parametrize(("m", "n", "k"), [(16, 576, 7168), (300, 2112, 1024), (2048, 2048, 512)])
def test_the_same_bits_on_every_run(gpu, m, n, k):
    """Races show when the timing is disturbed, so another stream competes for the GPU."""
    a, b = operands(m, n, k)
    rival, clutter = torch.cuda.Stream(), torch.zeros(2**24)
    torch.cuda.synchronize()
    for plan in one_plan_of_each_kind(lambda: octile.gemm(a, b)):
        with planner.forced(plan):
            first = octile.gemm(a, b)
            differences = torch.zeros((), dtype=torch.int64)
            for _ in range(4):
                with torch.cuda.stream(rival):
                    clutter.add_(1)
                for result in [octile.gemm(a, b) for _ in range(5)]:
                    differences += (result != first).sum()
        assert differences == 0, repr(plan)
    torch.cuda.synchronize()
