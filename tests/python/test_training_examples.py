"""The training and benchmark examples, at tiny sizes."""

import importlib
import re
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_fp8_training_follows_bf16(example, tmp_path):
    pytest.importorskip("matplotlib")
    text, plot = tmp_path / "text.txt", tmp_path / "losses.png"
    text.write_text(example("corpus").language_reference()[:20_000], "utf-8")
    sizes = "--device=cpu --steps=20 --batch=4 --context=32 --width=64 --depth=2"
    runs = example("train").main([*sizes.split(), f"--text={text}", f"--plot={plot}"])
    bf16, fp8 = runs["BF16"], runs["FP8"]
    assert fp8.held_out_loss < 0.8 * fp8.losses[0]
    assert fp8.losses != bf16.losses
    assert fp8.final_loss == pytest.approx(bf16.final_loss, rel=0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_lora_on_fp8_weights_follows_bf16(example, device):
    pytest.importorskip("peft")
    from tiny_models import tiny_model

    lora = example("finetune_lora")
    sizes = "--steps=12 --batch=1 --window-tokens=16 --held-out=16 --learning-rate=2e-3"
    # The held-out windows all differ, so that the rounding of single tokens averages out.
    model, tokens = tiny_model("llama", num_hidden_layers=1), torch.randint(8, (28 * 16,))
    runs = lora.compare(model, tokens, lora.parse_options(sizes.split()))
    assert runs["FP8"].tuned < 0.9 * runs["FP8"].before
    assert runs["FP8"] != runs["BF16"]
    assert runs["FP8"] == pytest.approx(runs["BF16"], rel=0.02)


def test_the_default_text_is_plentiful(example):
    assert len(example("corpus").python_prose()) > 1_000_000


def test_the_linear_benchmark(example, capsys):
    example("benchmark_linear").main(["--device=cpu", "--tokens=32", "--inputs=64", "--outputs=48"])
    decibels = re.findall(r"FP8: .*weight gradient ([\d.]+) dB", capsys.readouterr().out)
    assert len(decibels) == 3
    assert all(25 < float(value) < 35 for value in decibels)


def test_the_decoder_layer_benchmark(example, capsys):
    pytest.importorskip("transformers")
    sizes = "--device=cpu --tokens=2 --hidden=64 --intermediate=64 --heads=1 --kv-heads=1"
    example("benchmark_decoder_layer").main(sizes.split())
    assert re.search(r"2 tokens: BF16 [\d.]+ us, FP8 [\d.]+ us", capsys.readouterr().out)


def test_the_training_benchmark(example, capsys):
    pytest.importorskip("transformers")
    sizes = "--tiny --device=cpu --layers=1 --vocabulary=4 --batch=2 --context=32 --steps=2"
    runs = example("benchmark_training").main(sizes.split())
    assert runs["FP8"].losses != runs["BF16"].losses
    assert runs["FP8"].losses == pytest.approx(runs["BF16"].losses, rel=0.005)
    assert len(re.findall(r": [\d,]+ tokens/s", capsys.readouterr().out)) == 2
