"""The commands refuse impossible shapes before they build anything."""

import itertools

import pytest
import torch

import octile
from octile._bench.suites import SUITES
from octile._cli import main
from octile._measure import check, feasibility, workloads
from octile._measure.shape import PRODUCTS, UNGROUPED, Shape

GROUPED = ("masked", "contiguous", "gated", "k_grouped", "list")
IMPOSSIBLE = {
    **{f"{op}:1000000x1x16x16": "1000000 groups, and at most 65536" for op in GROUPED},
    f"1x1x{2**30 + 1}": "1073741825 rows or columns, and at most 1073741824",
    f"wgrad:1x{10**400}x1": "rows or columns, and at most 1073741824",
    f"batched:{2**20}x{2**11}x1x1": "2147483648 rows or columns in a tensor",
    f"masked:1x{2**30}x1x1": "2147483648 rows or columns in a tensor",
    f"gated:1x1x{2**30}x1": "2147483648 rows or columns in a tensor",
    f"k_grouped:8x1x1x{2**29}": "rows or columns in a tensor",
    f"{2**20}x{2**20}x1": "2147483648 tiles",
    "contiguous:65536x1x8192x16": "2147483648 tiles",
    **{f"{op}1x{2**22}x{2**22}": "GB of memory" for op in ("", "wgrad:")},
    **{f"{op}:64x1x{2**19}x{2**19}": "GB of memory" for op in (*GROUPED, "batched")},
}


@pytest.fixture
def nothing_is_built(monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda *_, **__: pytest.fail("a tensor was allocated"))


@pytest.mark.parametrize("shape", IMPOSSIBLE, ids=lambda shape: shape[:40])
def test_an_impossible_shape_is_refused(back_end, tuning_dir, nothing_is_built, capsys, shape):
    shapes = ["4x64x128", shape]
    with pytest.raises(ValueError, match=f"^tune: {shape} .*{IMPOSSIBLE[shape]}"):
        octile.tune(shapes, device=back_end)
    for command in (["tune"], ["bench", "--shape"]):
        assert main([*command, *shapes, "--device", back_end]) == 1
        assert IMPOSSIBLE[shape] in capsys.readouterr().err
    assert not tuning_dir.exists()


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [
        ("moe:1000000x1x16x16", "1000000 groups"),
        (f"moe:8x{2**28}x16x16", "rows or columns in a tensor"),
        (f"moe:64x1x{2**18}x{2**18}", "GB of memory"),
        ("block:65536x16x16x16x16", "65536 tokens, and at most 65535"),
        (f"block:1x{2**16}x16x16x{2**26}", "GB of memory"),
    ],
)
def test_an_impossible_layer_is_refused(back_end, nothing_is_built, capsys, shape, complaint):
    assert main(["bench", "--shape", shape, "--device", back_end]) == 1
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(("tokens", "complaint"), [(2**31, "out of range"), (2**26, "of memory")])
def test_the_demo_refuses_too_many_tokens(back_end, capsys, tokens, complaint):
    assert main(["demo", "--tokens", str(tokens), "--device", back_end]) == 1
    assert complaint in capsys.readouterr().err


def test_the_benchmark_needs_under_a_quarter_of_an_h100():
    shapes = [shape for suite in SUITES.values() for shape in suite.shapes]
    for shape in [*shapes, Shape("list", 65536, 1, 16, 16), Shape("batched", 70000, 1, 16, 16)]:
        feasibility.require_within_limits(shape)
        assert feasibility.bytes_needed(shape, on_gpu=True) < 20e9, shape


@pytest.mark.parametrize("op", PRODUCTS)
@pytest.mark.parametrize("sizes", [(8, 512, 512), (1024, 16, 512), (512, 512, 16)])
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_estimate_is_near_what_is_allocated(op, sizes):
    shape = Shape(op, 1 if op in UNGROUPED else 4, *sizes)
    on_cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=on_cpu, profile_memory=True) as profile:
        work = workloads.build(shape, torch.device("cpu"))
        assert check.is_right(work.octile["octile"], work, check.expected_results(work))
    work.octile.clear()  # a cycle, which a later profile would see being freed
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    peak = max(itertools.accumulate(changes))
    assert 0.9 * peak < feasibility.bytes_needed(shape, on_gpu=False) < 1.25 * peak
