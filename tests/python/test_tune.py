"""Tuning, and the tables that it leaves for later processes."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import octile
from octile._cli import main
from octile._measure import timing, workloads
from octile._measure.shape import Shape
from octile._runtime import planner, tuning
from octile._tune import search
from oracle import product
from support import assert_same, per_block, per_row

DATA = Path(__file__).parent / "data"
N, K = 256, 512

# With NumPy and without torch, which takes seconds to import.
NUMPY_PRELUDE = f"""
import sys
sys.modules["torch"] = None
import numpy, octile
from octile._runtime import planner, tuning
def multiply(m):
    a, b = (numpy.zeros((rows, {K}), numpy.uint8) for rows in (m, {N}))
    octile.gemm((a, None), (b, None))
"""


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr(workloads, "_ROTATED_BYTES", 0)


@pytest.fixture
def rig(monkeypatch):
    """Replaces the clock: `rig(us)` gives each plan the time `us(its rank with the planner)`."""

    def rig_times(us):
        def batch(self, plan, shortening=1):
            rigged = timing.Batch(lambda copy: None, 1, 1, on_gpu=False)
            rigged.us_per_call = lambda replays: us(self.plans.index(plan))
            return rigged

        monkeypatch.setattr(search.Product, "batch", batch)

    return rig_times


def fourth_is_fastest(rank):
    return 5 if rank == 3 else 10


def rank_of_plan_for(m, **options):
    """Multiplies, checks the result, and says which of the planner's candidates ran."""
    a, b = per_row(m, K), per_block(N, K)
    assert_same(octile.gemm(a, b, **options), product(a, b))
    return planner.candidates().index(planner.last_plan())


def table_of(device):
    return tuning.table(0 if device == "cuda" else None)


def start(script, **environment):
    environment = {key: value for key, value in {**os.environ, **environment}.items() if value}
    command = [sys.executable, "-B", "-c", NUMPY_PRELUDE + script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def command(capsys, *arguments, status=0):
    with torch.device("cpu"):
        assert main([str(argument) for argument in arguments]) == status
    return capsys.readouterr()


def test_the_winner_serves_every_thread_and_nearby_rows(device, tuning_dir, rig):
    assert rank_of_plan_for(16) == 0
    rig(fourth_is_fastest)
    [result] = octile.tune([(16, N, K)], device=device)
    assert (result.shape, result.default_us, result.tuned_us) == (f"16x{N}x{K}", 10, 5)
    assert [rank_of_plan_for(m) for m in (16, 8, 100)] == [3, 0, 0]
    assert rank_of_plan_for(16, batch_invariant=True) == 0

    a, b = per_row(11, K), per_block(N, K)
    with ThreadPoolExecutor(1) as pool:
        out, plan = pool.submit(lambda: (octile.gemm(a, b), planner.last_plan())).result()
    assert_same(out, product(a, b))
    assert rank_of_plan_for(16) == 3
    assert plan == planner.last_plan()


@pytest.mark.parametrize("options", [{"batch_invariant": True}, {"num_sms": 7}])
def test_options_are_tuned_apart(device, tuning_dir, rig, options):
    rig(fourth_is_fastest)
    octile.tune([(16, N, K)], device=device, **options)
    assert (rank_of_plan_for(16, **options), rank_of_plan_for(16)) == (3, 0)


def test_a_winner_must_win_again(tuning_dir, rig):
    lucky_times = iter([5] * 7)  # for the screening and the final
    rig(lambda rank: next(lucky_times, 9.95) if rank == 3 else 10)
    [result] = octile.tune([(16, N, K)], device="cpu")
    assert result.tuned_us == result.default_us
    assert next(lucky_times, None) is None
    assert rank_of_plan_for(16) == 0


def test_a_wrong_winner_is_not_kept(tuning_dir, rig, monkeypatch):
    rig(fourth_is_fastest)
    right = octile.gemm

    def gemm(*arguments, **options):
        out = right(*arguments, **options)
        return out.add_(100) if planner.last_plan() == planner.candidates()[3] else out

    with monkeypatch.context() as patch:
        patch.setattr(octile, "gemm", gemm)
        with pytest.warns(UserWarning, match="gave a wrong result"):
            octile.tune([(16, N, K)], device="cpu")
    assert rank_of_plan_for(16) == 0


def test_tuning_leaves_the_random_numbers_alone(device, tuning_dir):
    torch.manual_seed(5)
    expected = torch.rand(4)
    torch.manual_seed(5)
    octile.tune("4x64x128", device=device, seconds=0)
    assert_same(torch.rand(4), expected)


def test_the_graphs_of_earlier_products_are_freed(gpu):
    work = workloads.build(Shape("contiguous", 4, 100, N, K), torch.device(gpu))
    reserved = []
    for _ in range(4):
        each = search.Product(work, work.octile["octile"])
        reserved.append(torch.cuda.memory_reserved())
        for plan in each.plans[:8]:
            each.batch(plan, 100)
        assert torch.cuda.memory_reserved() > reserved[-1]  # each graph has its own scratch
    assert reserved[-1] <= reserved[1]


def test_eight_processes_merge_their_entries_for_a_later_one(tuning_dir):
    script = """
print(flush=True)
sys.stdin.read()
for m in range({first}, 65, 8):
    multiply(m)
    with planner.forced(planner.candidates()[3]):
        multiply(m)
    tuning.save_last_plan()
"""
    writers = [start(script.format(first=first)) for first in range(1, 9)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()  # so that all start together
    assert [(writer.stderr.read(), writer.wait()) for writer in writers] == [("", 0)] * 8
    reader = start("""
for m in range(1, 65):
    multiply(m)
    print(planner.candidates().index(planner.last_plan()), end="")
""")
    assert reader.communicate() == ("3" * 64, "")


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "is damaged"),
        (lambda path: path.write_text(path.read_text().replace(" 16 ", " 15 ")), "is damaged"),
        (lambda path: path.write_bytes(b"\x89PNG\0"), "is not a tuning table"),
        (
            lambda path: (path.unlink(), shutil.copy(next(DATA.glob("cpu-*.plans")), path.parent)),
            "was made by another build",
        ),
    ],
    ids=["truncated", "edited", "foreign", "stale"],
)
def test_a_bad_table_is_reported_once_and_passed_over(tuning_dir, rig, capfd, spoil, fault):
    rig(fourth_is_fastest)
    octile.tune([(16, N, K)], device="cpu", progress=False)
    spoil(table_of("cpu").path)
    assert [rank_of_plan_for(m) for m in (16, 15)] == [0, 0]
    [report] = capfd.readouterr().err.splitlines()
    assert fault in report
    assert str(tuning_dir) in report
    assert fault in command(capfd, "info").out

    octile.tune([(16, N, K)], device="cpu", progress=False)
    assert rank_of_plan_for(16) == 3
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("environment", "folder"),
    [
        ({"HOME": "{}/home"}, "{}/home/.cache/octile"),
        ({"HOME": "{}/home", "XDG_CACHE_HOME": "{}/cache"}, "{}/cache/octile"),
        ({"HOME": "/dev/null"}, "/dev/null/.cache/octile"),
        ({"HOME": ""}, "None"),
    ],
)
def test_the_default_folder_need_not_exist(tmp_path, environment, folder):
    script = "multiply(1); path = tuning.table(None).path; print(path and path.parent, end='')"
    environment = {key: value.format(tmp_path) for key, value in environment.items()}
    process = start(script, **{"XDG_CACHE_HOME": "", **environment})
    assert process.communicate() == (folder.format(tmp_path), "")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "there is nothing to tune"),
        ({"shapes": (16, 128, 128)}, r"shapes holds 16; it must be a list, such as \[\("),
        ({"shapes": [(16, 128)]}, "'16x128' is not MxNxK"),
        ({"shapes": [(1, 1, 2**31)]}, "1x1x2147483648 is out of range"),
        ({"file": "missing.csv"}, "missing.csv cannot be read"),
        ({"model": "./missing"}, "there is no file or folder ./missing"),
        ({"tokens": [0]}, "one of tokens is 0"),
        ({"num_sms": 0}, "num_sms is 0"),
        ({"seconds": -1}, "seconds is -1"),
        ({"shapes": "1x1x1", "device": "cuda:99"}, "device is 'cuda:99'"),
        ({"shapes": "1x1x1"}, "there is nowhere to save the table; set OCTILE_TUNING_DIR"),
    ],
)
def test_bad_arguments(arguments, complaint):
    with pytest.raises(ValueError, match=f"^tune: {complaint}"):
        octile.tune(**arguments)


def test_the_command_says_at_once_that_it_cannot_save(tuning_dir, capsys):
    tuning_dir.touch()
    assert f"cannot write in {tuning_dir}" in command(capsys, "tune", "1x1x1", status=1).err


def test_the_command_tunes_every_kind_of_shape(device, tuning_dir, tmp_path, capsys):
    shapes = ["wgrad:72x128x256", "batched:3x5x128x256", "masked:1x20x128x256", "list:3x32x64x128"]
    shapes += ["contiguous:4x20x128x256", "gated:4x20x128x256", "k_grouped:3x64x128x200"]
    (tmp_path / "shapes.csv").write_text("M;N;K\n7;72;384\n")
    output = command(
        capsys, "tune", *shapes, "--file", tmp_path / "shapes.csv", "--model",
        DATA / "converted_llama", "--tokens", 2, "--seconds", 0, "--device", device,
    )  # fmt: skip
    for shape in [*shapes, "contiguous:4x20x128x256 by offsets", "7x72x384"]:
        assert f"] {shape}: " in output.err
    assert "] 2x" in output.err
    table = table_of(device)
    assert table.plans == output.err.count("\n")
    assert str(table.path) in output.out
    assert f"{table.plans} plans in {table.path}" in command(capsys, "info").out


def test_bench_is_untuned_unless_asked(device, tuning_dir, tmp_path, rig, capsys, monkeypatch):
    monkeypatch.setattr("octile._bench.peers.contenders", lambda work: {})
    bench = ("bench", "--device", device, "--shape", f"16x{N}x{K}", "--json", tmp_path / "out")
    assert "run `octile tune` first" in command(capsys, *bench, "--tuned", status=1).err
    rig(fourth_is_fastest)
    octile.tune([(16, N, K)], device=device)
    for flags, rank, described in (([], 0, "none"), (["--tuned"], 3, "1 plan")):
        command(capsys, *bench, *flags)
        assert planner.last_plan() == planner.candidates()[rank]
        assert json.loads((tmp_path / "out").read_text())["environment"]["tuning"] == described
