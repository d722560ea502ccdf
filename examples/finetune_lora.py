"""Fine-tunes LoRA adapters on a frozen language model twice, in BF16 and in FP8, and merges them.

Both runs start from the same adapters and see the same batches.
"""

import argparse
import copy
import random
from pathlib import Path
from typing import Any, NamedTuple

import torch
from corpus import language_reference
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from octile import convert


class Losses(NamedTuple):
    """On held-out text, in nats per token."""

    before: float
    tuned: float
    merged: float


@torch.no_grad()
def mean_loss(model: Any, windows: Tensor) -> float:
    losses = [model(input_ids=window, labels=window).loss for window in windows.split(1)]
    return float(torch.stack(losses).mean())


def finetune(base: Any, batches: list[Tensor], held_out: Tensor, options: Any) -> Losses:
    torch.manual_seed(options.seed)
    config = LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear")
    model: Any = get_peft_model(base, config)
    before = mean_loss(model, held_out)

    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapters, options.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return Losses(before, mean_loss(model, held_out), mean_loss(model.merge_and_unload(), held_out))


def compare(model: Any, tokens: Tensor, options: Any) -> dict[str, Losses]:
    windows = tokens.unfold(0, options.window_tokens, options.window_tokens)
    order = random.Random(options.seed).sample(range(len(windows)), len(windows))
    held_out, rest = windows[order[: options.held_out]], windows[order[options.held_out :]]
    batches = list(rest.split(options.batch))[: options.steps]
    print(f"{len(batches)} steps of {batches[0].numel()} tokens, {held_out.numel()} held out")

    results = {}
    for name, base in (("BF16", model), ("FP8", convert(copy.deepcopy(model)))):
        megabytes = base.get_memory_footprint() / 1e6
        losses = results[name] = finetune(base, batches, held_out, options)
        print(
            f"{name:>4}: {megabytes:.0f} MB, loss {losses.before:.4f} before, "
            f"{losses.tuned:.4f} tuned, {losses.merged:.4f} merged",
            flush=True,
        )
    return results


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--window-tokens", type=int, default=128)
    parser.add_argument("--held-out", type=int, default=16, metavar="WINDOWS")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse_options()
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    text = options.text.read_text("utf-8") if options.text else language_reference()
    tokens = AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
    compare(model.to(options.device), torch.tensor(tokens, device=options.device), options)


if __name__ == "__main__":
    main()
