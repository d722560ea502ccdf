"""A decoder layer of Qwen3-8B's size under a CUDA graph, BF16 against converted.

The weights are random. The tokens form one causal sequence, with no cache of keys and values.
"""

import argparse
import copy
import functools

import torch
from timing import Call, as_graph, median_us
from transformers.models.qwen3.configuration_qwen3 import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from octile import convert


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 64, 4096])
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--intermediate", type=int, default=12288)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    config = Qwen3Config(
        hidden_size=options.hidden,
        intermediate_size=options.intermediate,
        num_attention_heads=options.heads,
        num_key_value_heads=options.kv_heads,
    )
    config._attn_implementation = "sdpa"
    with torch.device(options.device):
        plain = Qwen3DecoderLayer(config, layer_idx=0).bfloat16().eval()
    layers = {"BF16": plain, "FP8": convert(copy.deepcopy(plain))}
    rotary = Qwen3RotaryEmbedding(config).to(options.device)

    for tokens in options.tokens:
        x = torch.randn(1, tokens, options.hidden, dtype=torch.bfloat16, device=options.device)
        angles = rotary(x, torch.arange(tokens, device=x.device)[None])
        calls: dict[str, Call] = {
            name: functools.partial(layer, x, position_embeddings=angles)
            for name, layer in layers.items()
        }
        if x.is_cuda:
            calls = {name: as_graph(call) for name, call in calls.items()}
        times = median_us(calls, repeats=5 if tokens > 1024 else 30, on_gpu=x.is_cuda)
        print(
            f"{tokens:>5} tokens: BF16 {times['BF16']:.1f} us, FP8 {times['FP8']:.1f} us, "
            f"{times['BF16'] / times['FP8']:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
