"""Trains one small transformer twice, in BF16 and in FP8, and compares the losses.

Both runs have the same FP32 starting weights and the same batches.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from corpus import python_prose
from matplotlib.figure import Figure
from small_transformer import HEAD_SIZE, Transformer
from torch import Tensor

CHUNK_BYTES = 2048
HELD_OUT_EVERY = 20


class Run(NamedTuple):
    losses: list[float]
    held_out_loss: float
    seconds: float

    @property
    def final_loss(self) -> float:
        """The mean over the last tenth of the steps."""
        return statistics.fmean(self.losses[-max(len(self.losses) // 10, 1) :])


def split_text(text: bytes, device: str) -> tuple[Tensor, Tensor]:
    """Holds out every twentieth chunk, so that both parts cover the same subjects."""
    whole = bytearray(text[: len(text) // CHUNK_BYTES * CHUNK_BYTES])
    chunks = torch.frombuffer(whole, dtype=torch.uint8).view(-1, CHUNK_BYTES).to(device).long()
    held_out = torch.arange(len(chunks), device=device) % HELD_OUT_EVERY == 0
    return chunks[~held_out].flatten(), chunks[held_out].flatten()


def learning_rate_factor(step: int, steps: int) -> float:
    """Warms up over a tenth of the steps, then falls to zero."""
    return min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps), 1)


def train(model: Transformer, text: Tensor, held_out: Tensor, options: argparse.Namespace) -> Run:
    started = time.perf_counter()
    autocast = torch.autocast(text.device.type, torch.bfloat16)
    optimizer = torch.optim.AdamW(
        model.parameters(), options.learning_rate, betas=(0.9, 0.95), fused=True
    )
    windows = text.unfold(0, options.context + 1, 1)
    generator = torch.Generator().manual_seed(options.seed)
    starts = torch.randint(len(windows), (options.steps, options.batch), generator=generator)

    losses = []  # left on the device, so that no step waits for it
    for step, batch in enumerate(starts.to(text.device)):
        for group in optimizer.param_groups:
            group["lr"] = options.learning_rate * learning_rate_factor(step, options.steps)
        with autocast:
            loss = model(windows[batch])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())

    unseen = held_out.unfold(0, options.context + 1, options.context)
    with torch.no_grad(), autocast:
        total = sum(model(batch) * len(batch) for batch in unseen.split(options.batch))
    held_out_loss = float(total) / len(unseen)
    return Run(torch.stack(losses).tolist(), held_out_loss, time.perf_counter() - started)


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        axes.plot(run.losses, label=f"{name}, ending at {run.final_loss:.4f}", lw=0.9, alpha=0.8)
    axes.set(xlabel="step", ylabel="training loss (nats per byte)")
    axes.legend()
    figure.savefig(path, dpi=120)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own docs")
    parser.add_argument("--plot", type=Path, metavar="FILE", default=Path("losses.png"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.width % HEAD_SIZE:
        parser.error(f"--width is {options.width}; it must be a multiple of {HEAD_SIZE}")
    return options


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    options = parse_options(arguments)
    raw = options.text.read_bytes() if options.text else python_prose().encode()
    if len(raw) < 2 * CHUNK_BYTES:
        raise SystemExit(f"--text has {len(raw)} bytes; it needs at least {2 * CHUNK_BYTES}")
    text, held_out = split_text(raw, options.device)
    print(f"{len(text):,} bytes to train on, {len(held_out):,} held out")

    torch.manual_seed(options.seed)
    sizes = options.width, options.depth, options.context
    models = {"BF16": Transformer(*sizes, fp8=False), "FP8": Transformer(*sizes, fp8=True)}
    models["FP8"].load_state_dict(models["BF16"].state_dict())

    runs = {}
    for name, model in models.items():
        run = runs[name] = train(model.to(options.device), text, held_out, options)
        print(
            f"{name:>4}: final loss {run.final_loss:.4f}, held-out loss {run.held_out_loss:.4f} "
            f"({run.seconds:.1f} s)",
            flush=True,
        )
    bf16, fp8 = runs.values()
    print(
        f"FP8 against BF16: final {fp8.final_loss / bf16.final_loss - 1:+.2%}, "
        f"held-out {fp8.held_out_loss / bf16.held_out_loss - 1:+.2%}"
    )
    plot(runs, options.plot)
    return runs


if __name__ == "__main__":
    main()
