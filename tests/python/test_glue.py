"""The Triton kernels that the benchmark and tuning put around products."""

import os
import subprocess
import sys

import pytest
import torch

from octile._measure import check, context, glue, workloads
from octile._measure.context import Context
from octile._measure.shape import Shape

SIZES = [(1, 128), (5, 200), (3, 5120)]


def assert_quantizes(out, expected, step):
    """`step` is the relative error that rounding to e4m3 may make."""
    groups = expected.split(128, dim=1)
    amax = torch.stack([group.abs().amax(dim=1) for group in groups], dim=1)
    torch.testing.assert_close(out.scales, amax / 448, rtol=1e-4, atol=0)
    torch.testing.assert_close(check.values(out), expected, rtol=step, atol=1e-3)


def check_kernels(device, rows, width, dependent, step):
    x = torch.randn((rows, 2 * width), dtype=torch.bfloat16, device=device)
    gates, ups = x.float().chunk(2, dim=1)
    out = glue.new_quantized(rows, width, torch.device(device))
    assert out.scales.stride() == (1, -(-rows // 4) * 4)
    glue.quantize(x[:, :width], out, dependent)
    assert_quantizes(out, gates, step)
    glue.swiglu_quantize(x, out, dependent)
    assert_quantizes(out, torch.nn.functional.silu(gates) * ups, step)

    first, total, weight = torch.empty_like(ups).bfloat16(), ups.bfloat16(), x[0, :width]
    glue.copy(x, first)
    assert torch.equal(first, x[:, :width])
    glue.add_rms_norm_quantize(first, total, weight, out, total, dependent)
    torch.testing.assert_close(total, (gates + ups).bfloat16())
    normed = torch.nn.functional.rms_norm(gates + ups, [width], weight.float(), glue.EPS)
    assert_quantizes(out, normed, step)


@pytest.mark.parametrize("dependent", [False, True])
@pytest.mark.parametrize(("rows", "width"), SIZES)
def test_the_kernels(gpu, rows, width, dependent):
    pytest.importorskip("triton")
    check_kernels(gpu, rows, width, dependent, step=0.063)


def test_the_kernels_in_tritons_interpreter():
    pytest.importorskip("triton")
    # The interpreter halves a value that rounds up to a power of two in e4m3.
    script = "from test_glue import *\nfor size in SIZES: check_kernels('cpu', *size, False, 0.51)"
    command = [sys.executable, "-B", "-c", script]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    finished = subprocess.run(command, env=environment, cwd=os.path.dirname(__file__), check=False)
    assert finished.returncode == 0


@pytest.mark.parametrize("place", [Context.EARLY_RELEASE, Context.ORDINARY])
def test_the_kernel_in_front_makes_a_dense_products_input(gpu, place, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(workloads, "_ROTATED_BYTES", 0)
    work = workloads.build(Shape("dense", 1, 5, 256, 512), torch.device(gpu))
    expected = check.expected_results(work)
    run = context.behind([context.kernel_in_front(place, work)], work.octile["octile"].run)
    work.a.scales.zero_()
    assert check.is_right(work.contender(run), work, expected)


def test_kernels_in_front_take_turns():
    calls = []
    run = context.behind([lambda: calls.append("a"), lambda: calls.append("b")], calls.append)
    for copy in range(3):
        run(copy)
    assert calls == ["a", 0, "b", 1, "a", 2]


def test_without_triton_a_gpu_has_only_the_ordinary_context(monkeypatch):
    monkeypatch.setattr(glue, "obstacle", lambda device: "no Triton")
    assert context.default_contexts(torch.device("cuda")) == [Context.ORDINARY]
    work = workloads.build(Shape("dense", 1, 5, 128, 128), torch.device("cpu"))
    assert isinstance(context.kernel_in_front(Context.ORDINARY, work)(), torch.Tensor)
    with pytest.raises(ValueError, match="early-release is not available: no Triton"):
        context.kernel_in_front(Context.EARLY_RELEASE, work)
