"""The `octile` command."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import octile
from octile._cli import main
from octile._measure import workloads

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


@pytest.mark.parametrize("shape", ["16x16", "0x1x1", "sparse:1x2x3", "masked:1x2x3", "1.5x2x3"])
def test_bench_refuses_bad_shapes(capsys, shape):
    with pytest.raises(SystemExit):
        main(["bench", "--shape", shape])
    assert "argument --shape" in capsys.readouterr().err
