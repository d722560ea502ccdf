"""Converts a language model to FP8, compares its perplexity on real text, and generates."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from corpus import language_reference
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from octile import convert


def spread_windows(tokens: Tensor, count: int, length: int) -> Tensor:
    """Up to `count` windows that do not overlap, from all over the text."""
    windows = tokens.unfold(0, min(length, len(tokens)), length)
    return windows[:: max(len(windows) // count, 1)][:count]


def perplexity(model: Any, windows: Tensor) -> float:
    losses = [model(window, labels=window).loss for window in windows.split(1)]
    return math.exp(torch.stack(losses).mean())


def answer(model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> str:
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    [tokens] = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    return str(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--keep", nargs="*", default=[], metavar="SUFFIX", help="layers in BF16")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the converted model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to(options.device)
    text = options.text.read_text("utf-8") if options.text else language_reference()
    tokens = torch.tensor(tokenizer.encode(text, verbose=False), device=options.device)
    windows = spread_windows(tokens, options.windows, options.window_tokens)
    print(f"{len(windows)} windows of {windows.shape[1]} tokens")

    before = perplexity(model, windows)
    print(f"BF16: perplexity {before:.3f}, {megabytes(model):.0f} MB", flush=True)
    convert(model, filter=lambda name, layer: not name.endswith(tuple(options.keep)))
    after = perplexity(model, windows)
    print(f" FP8: perplexity {after:.3f} ({after / before - 1:+.2%}), {megabytes(model):.0f} MB")
    print(f"> {options.prompt}\n{answer(model, tokenizer, options.prompt, options.new_tokens)}")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
