"""The benchmark's training steps."""

import json

import pytest
import torch

import octile
from octile._bench import report
from octile._bench.result import Result
from octile._bench.suites import SUITES
from octile._bench.training import TrainingStep
from octile._cli import main
from octile._measure.shape import parse_train_shape

SHAPES = ["train_mlp:130x256x128", "train_moe:70x4x256x128x2"]


def test_steps_are_timed_beside_bf16(back_end, tmp_path, monkeypatch):
    monkeypatch.setattr("octile._bench.peers.deep_gemm", lambda: None)
    options = ["--device", back_end, "--burst-ms", "1", "--json", str(tmp_path / "results")]
    assert main(["bench", *options, "--shape", *SHAPES]) == 0
    mlp, moe = results = json.loads((tmp_path / "results").read_text())["results"]
    assert [result["shape"] for result in results] == SHAPES
    assert [mlp[key] for key in ("groups", "m", "n", "k")] == [1, 130, 128, 256]
    assert (moe["op"], moe["groups"], moe["top_k"]) == ("train_moe", 4, 2)
    on_gpu = back_end == "cuda"
    names = ["octile", "bf16", *["octile_compiled", "bf16_compiled"] * on_gpu]
    for result in results:
        assert (list(result["times_us"]), result["dropped"]) == (names, {})
        assert list(result["peak_bytes"]) == names * on_gpu
        weights_bytes = 2 * 3 * 256 * 128 * result["groups"]
        assert all(peak > weights_bytes for peak in result["peak_bytes"].values())


@pytest.mark.parametrize("shape", SHAPES)
def test_a_wrong_part_of_any_result_shows(back_end, shape):
    step = TrainingStep(parse_train_shape(shape), torch.device(back_end))
    expected = step.expected()
    assert step.is_right(step.layer, expected)
    for index, tensor in enumerate(expected):
        wrong = tensor.clone()
        is_rows = index < 2
        wrong.view(-1, wrong.shape[-1])[: 1 if is_rows else 64, :128] *= -1
        assert not step.is_right(step.layer, [*expected[:index], wrong, *expected[index + 1 :]])


@pytest.mark.parametrize("shape", ["train_mlp:1x8x8", "train_moe:2x16x24x8x1"])
def test_tiny_steps_and_idle_experts_pass_the_check(back_end, shape):
    step = TrainingStep(parse_train_shape(shape), torch.device(back_end))
    assert step.is_right(step.layer, step.expected())


def test_a_wrong_gradient_is_not_timed(monkeypatch, capsys):
    right = octile.grouped_wgrad
    monkeypatch.setattr(octile, "grouped_wgrad", lambda *a, **k: right(*a, **k).flip(0))
    assert main(["bench", "--device", "cpu", "--shape", SHAPES[1]]) == 1
    assert f"octile gave a wrong result for {SHAPES[1]}" in capsys.readouterr().err


def test_the_table_has_memory_and_the_speedup_over_eager_bf16():
    [shape, _] = SUITES["train_mlp"].shapes
    times, peaks = {"octile": 2, "bf16": 6, "bf16_compiled": 4}, {"octile": 8e6, "bf16": 10e6}
    lines = report.table([Result("mlp", shape, "", 1, times, {}, {}, peaks)]).splitlines()
    assert lines[3].split() == ["train_mlp:8192x4096x12288", "8", "10", "0.80x"]
    assert "octile is 2.000x the fastest peer" in lines[4]
    assert "octile is 3.000x eager BF16" in lines[5]


@pytest.mark.parametrize("shape", ["train_mlp:1x2", "train_moe:8x2x8x8x3"])
def test_bad_shapes_are_refused(capsys, shape):
    with pytest.raises(SystemExit):
        main(["bench", "--shape", shape])
    assert repr(shape) in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [("train_moe:1x1000000x8x8x1", "1000000 groups"), (f"train_mlp:8x{2**18}x{2**18}", "memory")],
)
def test_impossible_shapes_are_refused(capsys, shape, complaint):
    assert main(["bench", "--device", "cpu", "--shape", shape]) == 1
    assert complaint in capsys.readouterr().err
