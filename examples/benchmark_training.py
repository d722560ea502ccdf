"""Trains a few layers of Qwen3-30B-A3B in BF16 and in FP8: tokens a second and peak memory.

The weights and the tokens are random. A step is the forward pass, the loss, the backward pass and
fused AdamW, with weights, gradients and the optimizer's state in BF16.
"""

import argparse
import gc
import statistics
import time
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import Module

import octile

QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
TINY = dict(zip(QWEN3_30B_A3B, (64, 2, 1, 32, 4, 2, 32), strict=True))

WARM_UP_STEPS = 2


class Run(NamedTuple):
    tokens_per_second: float
    peak_bytes: int | None
    """On a GPU, with the weights, their gradients and the optimizer's state."""
    losses: list[float]


def new_model(options: argparse.Namespace) -> Module:
    """The same weights on every call, drawn on the device."""
    config = transformers.Qwen3MoeConfig(
        **(TINY if options.tiny else QWEN3_30B_A3B),
        num_hidden_layers=options.layers,
        vocab_size=options.vocabulary,
        norm_topk_prob=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        model: Module = transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.bfloat16,
            attn_implementation="sdpa",
            experts_implementation="grouped_mm",
        )
    # Embeddings of the default size are no larger than attention's mean, which skews the routing.
    torch.nn.init.normal_(model.get_parameter("model.embed_tokens.weight"))
    return model.train()


def train(model: Module, batches: Tensor, learning_rate: float) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    if batches.is_cuda:
        torch.cuda.reset_peak_memory_stats(batches.device)
    losses, seconds = [], []
    for tokens in batches:
        started = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which waits for the device
        seconds.append(time.perf_counter() - started)
    peak_bytes = torch.cuda.max_memory_allocated(batches.device) if batches.is_cuda else None
    return Run(batches[0].numel() / statistics.median(seconds[WARM_UP_STEPS:]), peak_bytes, losses)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="the real model has 48")
    parser.add_argument(
        "--vocabulary",
        type=int,
        help="by default the real 151936 x layers / 48, so that the head keeps its share of a step",
    )
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--context", type=int, default=4096, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=8, help=f"timed, after {WARM_UP_STEPS} more")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--tiny", action="store_true", help="layers small enough for a CPU")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    if options.vocabulary is None:
        options.vocabulary = 151936 * options.layers // 48 // 128 * 128
    if min(options.layers, options.vocabulary, options.batch, options.steps) < 1:
        parser.error("--layers, --vocabulary, --batch and --steps must be positive")
    if options.context < 2:
        parser.error("--context must be at least 2, so that there is a token to predict")
    return options


def main(arguments: list[str] | None = None) -> dict[str, Run]:
    options = parse_options(arguments)
    torch.manual_seed(1)
    shape = WARM_UP_STEPS + options.steps, options.batch, options.context
    batches = torch.randint(options.vocabulary, shape, device=options.device)
    print(
        f"{options.layers} layers, a vocabulary of {options.vocabulary}, "
        f"{options.batch} x {options.context} tokens a step"
    )

    runs = {}
    for name in ("BF16", "FP8"):
        model = new_model(options)
        if name == "FP8":
            octile.convert(model, trainable=True)
        run = runs[name] = train(model, batches, options.learning_rate)
        del model
        gc.collect()  # or the next peak could count this model too
        memory = f", peak {run.peak_bytes / 1e9:.2f} GB" if run.peak_bytes else ""
        losses = f"loss {run.losses[0]:.4f} to {run.losses[-1]:.4f}"
        print(f"{name:>4}: {run.tokens_per_second:,.0f} tokens/s{memory}, {losses}", flush=True)

    bf16, fp8 = runs.values()
    ratio = fp8.peak_bytes and bf16.peak_bytes and fp8.peak_bytes / bf16.peak_bytes
    memory = f", in {ratio:.2f}x the memory" if ratio else ""
    print(f"FP8 is {fp8.tokens_per_second / bf16.tokens_per_second:.2f}x as fast{memory}")
    return runs


if __name__ == "__main__":
    main()
