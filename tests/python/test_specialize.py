"""Kernels that NVRTC compiles for one plan and shape. Compiling needs no GPU."""

import contextlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import octile
from octile._measure import workloads
from octile._measure.shape import parse_shape
from octile._runtime import planner, tuning
from octile._tune import nvrtc, specialize
from octile._tune.search import Product
from octile._tune.tuner import Job, Tuner
from oracle import product
from support import assert_same, per_block, per_row

TESTS = Path(__file__).parents[1]

# Between them: every layout, cluster shape and grouping.
CASES = {
    "16x512x1024": lambda plan, layout: layout == "swapped" and plan.k_splits == 2,
    "batched:3x40x200x896": lambda plan, layout: layout == "per_block" and plan.k_splits == 3,
    "masked:4x20x256x256": lambda plan, layout: layout == "swapped" and plan.cluster_cols == 2,
    "contiguous:4x300x520x256": lambda plan, layout: (
        layout == "per_block" and plan.cluster_rows == 2
    ),
    "k_grouped:3x256x264x200": lambda plan, layout: layout == "per_row",
}


@pytest.fixture(scope="module")
def compiler():
    return nvrtc.Compiler()


@pytest.fixture
def always_faster(monkeypatch):
    monkeypatch.setattr(workloads, "_ROTATED_BYTES", 0)
    monkeypatch.setattr(specialize, "rematch", lambda general, specialized: (10, 5))


@pytest.mark.parametrize("shape", CASES)
def test_kernels_compile_and_keep_their_bits(device, compiler, shape):
    work = workloads.build(parse_shape(shape), torch.device(device))
    call = Product(work, work.octile["octile"])
    plan = next(p for p in call.plans if CASES[shape](p, planner.kernels()[p.kernel].layout))
    cubin = compiler.compile(call.program(plan))
    assert cubin.startswith(b"\x7fELF")
    assert b"gemm_kernel" in cubin
    if device == "cuda":
        expected = call.bits(plan)
        with tuning.forced_kernel(cubin):
            assert torch.equal(call.bits(plan), expected)
            assert tuning.last_was_specialized()


def test_a_kernel_with_a_constant_k_passes_over_an_empty_half_tile(gpu, compiler):
    """Two CTAs share the third job, whose rows all lie in its first half."""
    work = workloads.build(parse_shape("masked:3x40x128x256"), torch.device(gpu))
    call = Product(work, work.octile["octile"])
    plan = next(p for p in call.plans if str(p) == "128x128 per_block")._replace(clusters=2)
    expected = call.bits(plan)
    with tuning.forced_kernel(compiler.compile(call.program(plan))):
        assert torch.equal(call.bits(plan), expected)


@pytest.mark.parametrize(
    ("name", "complaint"), [("spills", "spills registers"), ("serialized_wgmmas", "remark C75")]
)
def test_what_the_build_refuses_is_refused(compiler, name, complaint):
    source = (TESTS / "cpp" / "strict_nvcc" / f"{name}.cu").read_text()
    with pytest.raises(nvrtc.CompileError, match=complaint):
        compiler.compile("using uint64_t = unsigned long;\n" + source)


def test_only_kernels_that_compile_and_win_are_kept(tuning_dir, monkeypatch, capsys):
    """On the CPU, which runs a plan the same way whatever kernel comes with it."""

    def compile_unless_narrow(program):
        if "kExtent = {4, 64," in program:
            raise nvrtc.CompileError("it spills registers")
        return program.encode()

    times = iter([(10, 10), (10, 5)])
    monkeypatch.setattr(specialize, "rematch", lambda general, specialized: next(times))
    monkeypatch.setattr(tuning, "forced_kernel", contextlib.nullcontext)
    jobs = [Job(parse_shape(f"4x{n}x128"), specialize=n != 32) for n in (32, 64, 128, 256)]
    tuner = Tuner(torch.device("cpu"), seconds=0, shows_progress=True)
    results = tuner.run(jobs, SimpleNamespace(compile=compile_unless_narrow))
    assert [result.specialized for result in results] == [False, False, False, True]
    assert "4x64x128: not kept, since it spills registers" in capsys.readouterr().err
    assert tuning.table(None).contents() == "4 plans (1 specialized)"
    [cubin] = tuning_dir.glob("*.cubin")
    assert "kExtent = {4, 256," in cubin.read_text()


def test_a_missing_compiler_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "_roots", lambda: [tmp_path])
    with pytest.raises(RuntimeError, match=r"needs NVRTC 13 .* `pip install"):
        nvrtc.Compiler()


def test_missing_or_older_bindings_are_explained(monkeypatch):
    older = SimpleNamespace(nvrtcVersion=lambda: (0, 12, 8))
    for module, reason in ((None, "could not be loaded"), (older, r"loaded NVRTC 12\.8")):
        monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", module)
        with pytest.raises(RuntimeError, match=f"needs NVRTC 13 .* {reason}"):
            nvrtc.Compiler()


def test_a_mistake_in_a_program_is_quoted(compiler):
    with pytest.raises(nvrtc.CompileError, match=r"(?s)NVRTC_ERROR_COMPILATION.*no_such_name"):
        compiler.compile("int x = no_such_name;")


def test_the_cpu_has_nothing_to_specialize(tuning_dir):
    with pytest.raises(ValueError, match="tune: the cpu has no kernels to specialize"):
        octile.tune("1x1x1", specialize=True, device="cpu")


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [(lambda path: path.write_bytes(b"\x7fELF"), "is damaged"), (Path.unlink, "cannot be read")],
    ids=["truncated", "missing"],
)
def test_a_bad_cubin_is_reported_and_its_plan_kept(device, tuning_dir, capfd, spoil, fault):
    a, b = per_row(16, 512), per_block(256, 512)
    octile.gemm(a, b)
    plan = planner.candidates()[3]
    with planner.forced(plan):
        octile.gemm(a, b)
    tuning.save_last_plan(b"\x7fELF and the rest")
    [cubin] = tuning_dir.glob("*.cubin")
    spoil(cubin)

    assert_same(octile.gemm(a, b), product(a, b))
    assert (planner.last_plan(), tuning.last_was_specialized()) == (plan, False)
    assert f"{cubin} {fault}" in capfd.readouterr().err


def test_a_kept_kernel_serves_other_tokens_and_options(gpu, tuning_dir, always_faster):
    results = octile.tune(["16x520x1024", "wgrad:200x264x1024", "list:2x8x64x128"], specialize=True)
    assert [result.specialized for result in results] == [True, True, False]
    assert tuning.table(0).contents() == "3 plans (2 specialized)"

    a, b, bias = per_row(11, 1000), per_block(520, 1000), torch.ones(520)
    assert_same(octile.gemm(a, b, bias), product(a, b) + bias)
    assert tuning.last_was_specialized()
    a, b, out = per_row(200, 640), per_row(264, 640), torch.ones(200, 264)
    assert_same(octile.gemm(a, b, out=out, accumulate=True), product(a, b) + 1)
    assert tuning.last_was_specialized()


def test_a_later_process_loads_on_each_gpu_while_capturing(gpu, tuning_dir, always_faster):
    octile.tune("16x512x1024", specialize=True)
    script = """
import sys, octile, oracle, support, torch
from octile._runtime import tuning
for index in range(torch.cuda.device_count()):
    if torch.cuda.get_device_name(index) != torch.cuda.get_device_name(0):
        continue
    with torch.cuda.device(index), torch.device("cuda", index):
        a, b = support.per_row(16, 1024), support.per_block(512, 1024)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            out = octile.gemm(a, b)
        assert tuning.last_was_specialized()
        graph.replay()
        support.assert_same(out, oracle.product(a, b))
assert "octile._tune.nvrtc" not in sys.modules
"""
    subprocess.run([sys.executable, "-B", "-c", script], cwd=TESTS / "python", check=True)
