"""The benchmark's blocks, contexts, contenders and scores."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch

import octile
from octile._bench import peers, report, vllm_experts
from octile._bench.block import Block
from octile._bench.moe_layer import MoeLayer
from octile._bench.result import Result
from octile._cli import main
from octile._measure import workloads
from octile._measure.context import Context
from octile._measure.shape import BlockShape, Shape
from octile._tune import search

SMALL_BLOCK = BlockShape(5, 256, 384, 128, 256)


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr(workloads, "_ROTATED_BYTES", 0)


@pytest.fixture
def bench(back_end, tmp_path, monkeypatch):
    """Runs the command without DeepGEMM, which is slow to compile, and returns its JSON."""
    monkeypatch.setattr(peers, "deep_gemm", lambda: None)

    def run(*arguments):
        path = tmp_path / "results.json"
        options = ["--device", back_end, "--burst-ms", "1", "--json", str(path)]
        assert main(["bench", *options, *arguments]) == 0
        return json.loads(path.read_text())

    return run


def test_a_blocks_values_stay_realistic(back_end):
    block = Block(SMALL_BLOCK, torch.device(back_end), {})
    for _ in range(300):
        block.run_octile(0)
    for values in (block.x, block.total, block.qkv):
        assert 0.3 < values.float().std() < 3
    similarities = block.x.float().corrcoef().triu(1)
    assert similarities.abs().max() < 0.5


@pytest.mark.parametrize("step", ["add_rms_norm_quantize", "gemm", "gate_quantize"])
def test_a_block_that_leaves_out_a_step_is_wrong(back_end, monkeypatch, step):
    block = Block(SMALL_BLOCK, torch.device(back_end), {})
    expected = block.expected()
    assert block.is_right(block.run_octile, expected)
    monkeypatch.setattr(octile, step, lambda *_, **__: None)
    assert not block.is_right(block.run_octile, expected)


def test_every_contender_is_timed_on_a_block(bench, back_end):
    [result] = bench("--shape", str(SMALL_BLOCK))["results"]
    with_glue = ["octile_drop_in"] * (back_end == "cuda")
    if with_glue and peers.deep_gemm():
        with_glue += ["deepgemm", "deepgemm_pdl"]
    assert list(result["times_us"]) == ["octile", "octile_gated", *with_glue]
    assert (result["shape"], result["contexts"]) == ("block:5x256x384x128x256", {})


def test_the_layer_is_timed_wherever_deep_gemm_has_a_call(bench):
    shapes = ["5x256x512", "wgrad:128x256x256", "k_grouped:2x128x128x100"]
    shapes += [f"{op}:2x16x256x512" for op in ("masked", "contiguous", "batched")]
    for result in bench("--shape", *shapes)["results"]:
        assert "octile_drop_in" not in result["dropped"]
        assert all("octile_drop_in" in times for times in result["contexts"].values())


def all_choices(op, experts, tokens):
    layer = MoeLayer(Shape(op, experts, tokens, 16, 16), torch.device("cpu"), False)
    return layer, torch.stack([layer.choices(turn).ids for turn in range(layer.turns)])


def test_calls_get_new_choices_if_few_experts_are_hit():
    layer, ids = all_choices("moe", 256, 1)
    assert len(ids.unique(dim=0)) == len(ids) > 1
    assert len(ids.unique()) > 128
    assert layer.floor_us() == pytest.approx(workloads.floor_us(8 * 3 * 16 * 16, 0))
    assert all_choices("moe", 256, 256)[0].turns == 1


@pytest.mark.parametrize("tokens", [4, 1000])
def test_a_tenth_of_the_experts_get_half_of_skewed_choices(tokens):
    _, ids = all_choices("moe_skewed", 100, tokens)
    assert ids.flatten().bincount().topk(10).values.sum() == ids.numel() // 2
    assert (ids.sort().values.diff() > 0).all()


def test_seven_eighths_of_parallel_choices_are_elsewhere():
    layer, ids = all_choices("moe_parallel", 16, 2000)
    assert (layer.expert_map[ids] < 0).float().mean() == pytest.approx(7 / 8, abs=0.01)


@pytest.mark.parametrize("op", ["moe", "moe_skewed", "moe_parallel"])
def test_a_layer_that_leaves_out_a_choice_is_wrong(back_end, op):
    layer = MoeLayer(Shape(op, 16, 40, 256, 256), torch.device(back_end), False)
    expected = layer.expected()
    assert layer.octile_is_right(expected)
    assert layer.peer_is_right(layer.run_octile, expected)
    ids = layer.choices(0).ids
    ids[tuple((ids < 16).nonzero()[-1])] = -1
    assert not layer.octile_is_right(expected)
    assert not layer.peer_is_right(layer.run_octile, expected)


def test_a_layer_is_timed_beside_the_peers_that_get_it_right(bench, monkeypatch):
    """The stand-in for vLLM has scales of its own, refuses one tile, and gets another wrong."""
    configs = []

    def fused_experts(hidden_states, w1, w2, topk_weights, topk_ids, **options):
        columns = configs[-1] and configs[-1]["BLOCK_SIZE_N"]
        assert columns != 64, "no such tile"
        scales = options["quant_config"]
        return octile.moe(
            hidden_states, (w1, scales["w1_scale"]), (w2, scales["w2_scale"]), topk_ids,
            topk_weights * (0.5 if columns else 1), expert_map=options["expert_map"],
            power_of_two=True,
        )  # fmt: skip

    def override(config):
        configs.append(config)
        return contextlib.nullcontext()

    library = vllm_experts.Library("0", fused_experts, dict, override)
    monkeypatch.setattr(vllm_experts, "load", lambda: library)
    monkeypatch.setattr(peers, "layer_contenders", vllm_experts.contenders)  # also on the CPU
    shapes = [f"{op}:8x5x128x256" for op in ("moe", "moe_skewed", "moe_parallel")]
    results = bench("--shape", *shapes)["results"]
    assert [result["shape"] for result in results] == shapes
    for result in results:
        assert list(result["times_us"]) == ["octile", "vllm"]
        assert result["dropped"]["vllm_16x64"] == "AssertionError: no such tile"
        assert result["dropped"]["vllm_16x128"] == "wrong result"


def test_vllms_experts_are_timed(bench, back_end):
    if back_end == "cpu" or isinstance(vllm_experts.load(), str):
        pytest.skip("needs vLLM and a GPU")
    for result in bench("--shape", "moe:16x5x128x256", "moe_parallel:4x300x128x256")["results"]:
        assert result["dropped"] == {}
        assert len(result["times_us"]) == 4


def test_the_peer_is_never_octiles_layer(tmp_path):
    (tmp_path / "deep_gemm.py").write_text("__version__ = 'real'")
    script = """
import octile.compat
octile.compat.install()
import deep_gemm
from octile._bench import peers
print(deep_gemm.__name__, peers.deep_gemm().__version__)
"""
    environment = {**os.environ, "OCTILE_REPLACE_DEEP_GEMM": "1"}
    command = [sys.executable, "-B", "-c", script]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.split() == ["octile.compat.deep_gemm", "real"]


@pytest.mark.parametrize(
    ("flags", "contexts", "conditions"),
    [
        (["--back-to-back"], ["back-to-back"], None),
        (["--interleaved"], ["ordinary"], "interleaved"),
        (["--context", "back-to-back", "ordinary"], ["ordinary", "back-to-back"], None),
    ],
)
def test_contexts_are_named(bench, capsys, flags, contexts, conditions):
    written = bench("--shape", "4x128x128", *flags)
    assert written["environment"]["contexts"] == ", ".join(contexts)
    assert written["environment"].get("conditions") == conditions
    [result] = written["results"]
    assert list(result["contexts"]) == contexts
    assert result["times_us"] == result["contexts"][contexts[-1]]
    output = capsys.readouterr().out
    assert all(f"custom, {context} (us)" in output for context in contexts)


def test_the_default_is_in_context_on_a_gpu(bench, back_end):
    expected = "early-release, ordinary" if back_end == "cuda" else "back-to-back"
    assert bench("--shape", "4x128x128")["environment"]["contexts"] == expected


def test_the_cpu_has_no_early_release(capsys):
    assert main(["bench", "--device", "cpu", "--context", "all"]) == 1
    assert "early-release is not available: Triton's kernels need a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--back-to-back"]])
def test_tuning_is_in_context_unless_asked(tuning_dir, monkeypatch, flags):
    fronts = []
    contexts = [Context.EARLY_RELEASE, Context.ORDINARY]
    monkeypatch.setattr("octile._tune.tuner.default_contexts", lambda device: contexts)
    monkeypatch.setattr(search, "kernel_in_front", lambda each, _: lambda: fronts.append(each))
    assert main(["tune", "4x64x128", "--seconds", "0", "--device", "cpu", *flags]) == 0
    assert set(fronts) == ({Context.BACK_TO_BACK} if flags else set(contexts))


def test_scores_come_from_the_contexts_of_a_model():
    def result(m, *octile_us):
        peer_us = {"deepgemm": 9, "deepgemm_pdl": 8, "cublas": 4}
        times = [{"octile": us, "octile_drop_in": 4 * us, **peer_us} for us in octile_us]
        contexts = dict(zip(Context, times, strict=True))
        return Result("mid", Shape("dense", 1, m, 2, 3), "", 1, times[-1], {}, contexts)

    results = [result(1, 1, 4, 0.5), result(2, 4, 16, 0.5)]
    title = "score of mid, early-release and ordinary"
    assert report.table(results).splitlines()[-2:] == [
        f"{title}: octile is 1.000x the fastest peer, and at worst 0.50x, on 2x2x3",
        f"{title}: octile_drop_in is 0.500x DeepGEMM, and at worst 0.25x, on 2x2x3",
    ]
    written = json.loads(report.as_json(results, {}))
    assert written["suites"]["mid"]["speedup"] == pytest.approx(8)  # back to back
    scores = written["scores"]["mid"]
    assert scores["octile"] == pytest.approx({"mean": 1, "worst": 0.5, "worst_shape": "2x2x3"})
    assert scores["contexts"]["early-release"]["octile"]["mean"] == pytest.approx(2)
    assert written["results"][0]["scores"] == pytest.approx({"octile": 2, "octile_drop_in": 1})
    assert b"mid, early-release and ordinary: 1.00x" in report.as_plot(results, "", "svg")
