"""Every Python example in the manual runs, on the CPU."""

import re
from pathlib import Path

import pytest
import torch

import octile

ROOT = Path(__file__).parents[2]


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def small_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=128, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)


def names_in_fragments():
    """What an example without imports may take for granted."""
    topk_weights, topk_ids = torch.rand(4, 8).topk(2)
    tokens = {"x": torch.randn(4, 2048), "topk_ids": topk_ids, "topk_weights": topk_weights}
    return {"torch": torch, "octile": octile, "nn": octile.nn, "model": small_model(), **tokens}


EXAMPLES = [
    pytest.param(example, id=f"{page.name}_{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, example in enumerate(examples_in(page), 1)
]


def test_the_first_page_has_an_example():
    assert examples_in(ROOT / "README.md")


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = example.replace('"cuda"', '"cpu"')
    is_whole = re.search(r"^(import|from) ", example, re.MULTILINE)
    exec(example, {} if is_whole else names_in_fragments())
