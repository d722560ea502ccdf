"""The `octile` command."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import octile
from octile._bench import report
from octile._bench.result import Result
from octile._cli import bench, main
from octile._cli.checkpoint import linear_weights
from octile._measure import workloads
from octile._measure.shape import Shape
from oracle import values
from support import assert_same, per_block

SAMPLE_RESULTS = Path(__file__).parent / "data" / "bench_format_1.json"
SMALL_SHAPES = [
    "16x512x512",
    "wgrad:200x256x512",
    "batched:3x5x128x256",
    "masked:4x20x256x256",
    "contiguous:4x20x256x256",
    "gated:4x20x192x256",
    "k_grouped:3x128x256x200",
    "list:3x32x256x256",
    "block:5x256x384x128x256",
]


def run(capsys, *arguments, status=0):
    # The commands place their own tensors, as in a process with no default device.
    with torch.device("cpu"):
        assert main([str(argument) for argument in arguments]) == status
    return capsys.readouterr()


def test_info(capsys):
    output = run(capsys, "info").out
    assert f"Octile {octile.__version__}" in output
    assert ("cuda:0" if torch.cuda.is_available() else "No GPU was found") in output


def test_demo_says_where_it_runs(device, capsys):
    output = run(capsys, "demo", "--device", device, "--tokens", 16).out
    assert (torch.cuda.get_device_name() if device == "cuda" else "the CPU") in output
    assert "2 layers: worst fp8 error 0.03" in output


def test_demo_runs_a_checkpoints_linear_layers(device, capsys, tmp_path):
    data, scales = octile.quantize(torch.randn(256, 384), (128, 128))
    tensors = {
        "embed_tokens.weight": torch.randn(64, 128),
        "layers.10.weight": torch.randn(100, 136).half(),
        "layers.2.weight": data,
        "layers.2.weight_scale_inv": scales,
        "norm.weight": torch.ones(128),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    for model in (tmp_path, tmp_path / "model.safetensors"):
        lines = run(capsys, "demo", "--device", device, "--model", model).out.splitlines()
        layers = [line.split()[:3] for line in lines[3:-1]]
        assert layers == [["layers.2", "256", "384"], ["layers.10", "100", "136"]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
def test_demo_takes_scales_of_any_float_type(capsys, tmp_path, dtype):
    data, scales = per_block(256, 384)
    save_file(
        {"a.weight": data, "a.weight_scale_inv": scales.to(dtype)}, tmp_path / "a.safetensors"
    )
    assert_same(dict(linear_weights(str(tmp_path)))["a"], values((data, scales)))
    assert "1 layer: worst fp8 error 0.0" in run(capsys, "demo", "--model", tmp_path).out


def test_demo_takes_scales_for_rows_and_names_what_it_leaves_out(capsys, tmp_path):
    data, scales = per_block(16, 128)[0], torch.rand(16, 1)
    tensors = {"a.weight": data, "a.weight_scale": scales, "b.weight": data.clone()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same(dict(linear_weights(str(tmp_path)))["a"], data.float() * scales)
    printed = run(capsys, "demo", "--model", tmp_path)
    assert "1 layer:" in printed.out
    assert "b.weight is left out: it is torch.float8_e4m3fn without scales" in printed.err


@pytest.mark.parametrize("scales", [torch.ones(4, 6), torch.ones(2, 3, dtype=torch.uint8)])
def test_demo_names_the_layer_whose_scales_it_cannot_use(capsys, tmp_path, scales):
    tensors = {"\x1b[2J.weight": per_block(256, 384)[0], "\x1b[2J.weight_scale_inv": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    complaint = run(capsys, "demo", "--model", tmp_path, status=1).err
    assert complaint.startswith(r"octile demo: \x1b[2J.weight cannot be read")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("layer", "abc")
def test_demo_counts_layers_that_are_not_finite(device, capsys, tmp_path, layer, value):
    tensors = {f"{name}.weight": torch.randn(128, 128) for name in "abc"}
    tensors[f"{layer}.weight"][3, 5] = value
    save_file(tensors, tmp_path / "model.safetensors")
    output = run(capsys, "demo", "--device", device, "--model", tmp_path).out
    assert "3 layers: worst fp8 error nan, worst gemm error nan" in output
    assert f"NaN or infinity in: {layer}\n" in output


def test_demo_spells_out_what_a_terminal_would_obey(capsys, tmp_path):
    save_file({"é\x1b[2J\n\x9b\u202e.weight": torch.ones(4, 4)}, tmp_path / "model.safetensors")
    lines = run(capsys, "demo", "--model", tmp_path).out.splitlines()
    assert lines[3].split()[:3] == [r"é\x1b[2J\n\x9b\u202e", "4", "4"]


def test_demo_explains_bad_models(capsys, tmp_path):
    def complaint(model):
        return run(capsys, "demo", "--model", model, status=1).err

    assert "there is no file or folder" in complaint(tmp_path / "missing.safetensors")
    assert "has no .safetensors files" in complaint(tmp_path)
    (tmp_path / "model.safetensors").write_text("not a checkpoint")
    assert "is not a safetensors file" in complaint(tmp_path)
    save_file({"norm.weight": torch.ones(4)}, tmp_path / "model.safetensors")
    assert "has no linear layers" in complaint(tmp_path)


def test_bench_writes_a_table_json_and_a_plot(device, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "_ROTATED_BYTES", 0)
    monkeypatch.setattr("octile._bench.peers.deep_gemm", lambda: None)
    results, plot = tmp_path / "results.json", tmp_path / "plot.png"
    output = run(
        capsys, "bench", "--device", device, "--shape", *SMALL_SHAPES, "--json", results,
        "--plot", plot,
    )  # fmt: skip
    assert all(shape in output.out and shape in output.err for shape in SMALL_SHAPES)
    assert plot.read_bytes().startswith(b"\x89PNG")

    written, sample = json.loads(results.read_text()), json.loads(SAMPLE_RESULTS.read_text())
    assert written["format"] == sample["format"]
    assert written.keys() >= sample.keys()
    assert len(written["results"]) == len(SMALL_SHAPES)
    assert written["suites"]["custom"].keys() == sample["suites"]["decode"].keys()
    assert "not_measured" not in written["environment"]
    for result in written["results"]:
        assert result.keys() >= sample["results"][0].keys()
        assert result["times_us"]["octile"] > 0


def test_bench_under_other_conditions(device, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "_ROTATED_BYTES", 0)
    monkeypatch.setattr("octile._bench.peers.deep_gemm", lambda: None)
    path = tmp_path / "results.json"
    run(
        capsys, "bench", "--device", device, "--shape", "1x64x8192", "moe:8x5x192x256",
        "--batch-invariant", "--interleaved", "--json", path,
    )  # fmt: skip
    written = json.loads(path.read_text())
    assert written["environment"]["conditions"] == "batch_invariant, interleaved"
    assert [result["op"] for result in written["results"]] == ["dense", "moe"]
    assert not any("K/" in result["plan"] for result in written["results"])


def test_bench_will_not_time_a_wrong_result(device, capsys, monkeypatch):
    right = octile.gemm
    monkeypatch.setattr(octile, "gemm", lambda a, b, out: right(a, b, out=out)[3, 5].add_(10))
    output = run(capsys, "bench", "--device", device, "--shape", "16x1024x1024", status=1)
    assert "gave a wrong result for 16x1024x1024" in output.err


@pytest.mark.parametrize(
    "shape",
    ["16x16", "0x1x1", "sparse:1x2x3", "masked:1x2x3", "1.5x2x3", "block:1x2x3", "block:1x8x8x9x8"],
)
def test_bench_refuses_bad_shapes(capsys, shape):
    with pytest.raises(SystemExit):
        main(["bench", "--shape", shape])
    assert "argument --shape" in capsys.readouterr().err


def test_bench_reports_speedups_and_no_targets():
    results = [Result("decode", Shape("dense", 1, 1, 2, 3), "", 1, {"octile": 2, "cublas": 3}, {})]
    assert "decode: octile is 1.500x the fastest peer" in report.table(results)
    suites = json.loads(report.as_json(results, {}))["suites"]
    assert suites == {"decode": {"speedup": pytest.approx(1.5), "target": None}}


QUICK_BENCH = ("bench", "--device", "cpu", "--shape", "1x16x16", "2x16x16", "3x16x16")


@pytest.fixture
def fail_at(monkeypatch):
    """`fail_at(m, failure)` makes the shape with m rows raise. The others take no time."""

    def fail(m, failure):
        def measure(suite, shape, *_):
            if shape.m == m:
                raise failure
            return Result(suite, shape, "a plan", None, {"octile": shape.m}, {})

        monkeypatch.setattr(bench, "measure", measure)

    return fail


def measured_rows(path):
    return [result["m"] for result in json.loads(path.read_text())["results"]]


@pytest.mark.parametrize(
    ("failure", "status", "complaint"),
    [
        (RuntimeError("CUDA error: a fault\nand advice"), 1, "at 3x16x16: CUDA error: a fault\n"),
        (torch.OutOfMemoryError("out of memory"), 1, "at 3x16x16: out of memory"),
        (MemoryError(), 1, "at 3x16x16: MemoryError"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_bench_keeps_the_results_before_a_failure(
    capsys, tmp_path, fail_at, failure, status, complaint
):
    fail_at(3, failure)
    results, plot = tmp_path / "results.json", tmp_path / "plot.svg"
    output = run(capsys, *QUICK_BENCH, "--json", results, "--plot", plot, status=status)
    assert complaint in output.err
    assert [line.split()[0] for line in output.out.splitlines()[2:]] == ["1x16x16", "2x16x16"]
    assert measured_rows(results) == [1, 2]
    assert json.loads(results.read_text())["environment"]["not_measured"] == "1 shape"
    assert "2x16x16" in plot.read_text()


def test_bench_keeps_the_results_before_an_unforeseen_error(capsys, fail_at):
    fail_at(3, ZeroDivisionError())
    with pytest.raises(ZeroDivisionError):
        main(QUICK_BENCH)
    assert "2x16x16" in capsys.readouterr().out


def test_bench_keeps_the_results_before_it_is_killed(tmp_path):
    script = f"""
import os, sys
from octile._cli import bench, main
measure = bench.measure
bench.measure = lambda suite, shape, *rest: (
    os.kill(os.getpid(), {signal.SIGKILL:d}) if shape.m == 3 else measure(suite, shape, *rest)
)
main(sys.argv[1:])
"""
    command = [sys.executable, "-B", "-c", script, *QUICK_BENCH, "--json", tmp_path / "out"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert measured_rows(tmp_path / "out") == [1, 2]


def test_bench_without_a_result_leaves_the_old_file(capsys, tmp_path, fail_at):
    fail_at(1, RuntimeError())
    (tmp_path / "out").write_text("old")
    run(capsys, *QUICK_BENCH, "--json", tmp_path / "out", status=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("option", ["--json", "--plot"])
def test_a_write_that_is_cut_off_leaves_the_old_file(capsys, tmp_path, fail_at, option):
    fail_at(None, None)
    path = tmp_path / "out.svg"
    run(capsys, *QUICK_BENCH, option, path)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        output = run(capsys, *QUICK_BENCH, option, path, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{option} {path} cannot be written: File too large" in output.err
    assert "1x16x16" in output.out
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


@pytest.mark.parametrize("option", ["--json", "--plot"])
@pytest.mark.parametrize(
    "name", ["missing/a.png", "folder.png", "file/a.png", "long" * 70 + ".png", "/proc/a.png"]
)
def test_an_unwritable_path_is_reported_before_the_run(capsys, tmp_path, option, name):
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "file").touch()
    output = run(capsys, *QUICK_BENCH, option, tmp_path / name, status=1)
    assert output.err.startswith(f"octile bench: {option} {tmp_path / name} ")
    assert not output.out


def test_one_file_cannot_hold_both_outputs(capsys, tmp_path):
    outputs = ("--json", tmp_path / "a.png", "--plot", tmp_path / "a.png")
    assert "give each its own file" in run(capsys, *QUICK_BENCH, *outputs, status=1).err


def test_bench_writes_through_links_and_into_pipes(capsys, tmp_path, fail_at):
    fail_at(None, None)
    link, target = tmp_path / "link", tmp_path / "target"
    target.touch(0o640)
    link.symlink_to(target)
    run(capsys, *QUICK_BENCH, "--json", link)
    assert (measured_rows(target), target.stat().st_mode & 0o777) == ([1, 2, 3], 0o640)
    assert link.is_symlink()

    reader, writer = os.pipe()
    run(capsys, *QUICK_BENCH, "--json", f"/dev/fd/{writer}")
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == target.read_text()
