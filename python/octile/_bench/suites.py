"""The benchmark's shapes."""

from collections.abc import Sequence
from typing import NamedTuple

from octile._measure.shape import AnyShape, BlockShape, Shape, TrainShape


class Suite(NamedTuple):
    shapes: Sequence[AnyShape]


# (N, K) of DeepSeek-V3's linear layers, and of its experts' two.
_LAYERS = [
    (2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168),
    (7168, 2048),
]  # fmt: skip
_EXPERT = [(4096, 7168), (7168, 2048)]
_EXPERT_SPLIT_8_WAYS = [(512, 7168), (7168, 256)]
_QWEN3_EXPERT = [(1536, 2048), (2048, 768)]
# The hidden, qkv, attention and intermediate widths of Qwen3-8B, of a quarter of Qwen3-32B, and of
# Qwen3-1.7B.
_BLOCKS = [(4096, 6144, 4096, 12288), (5120, 2560, 2048, 6400), (2048, 4096, 2048, 6144)]
# The experts on one GPU, and their intermediate and hidden widths: DeepSeek-V3 split eight ways by
# width and by experts, Qwen3-30B-A3B, and a layer of many narrow experts.
_EXPERT_LAYERS = [(256, 256, 7168), (32, 2048, 7168), (128, 768, 2048), (256, 512, 2048)]
_EIGHTHS_OF_LAYERS = [(32, 2048, 7168), (16, 768, 2048), (32, 512, 2048)]


def _shapes(op: str, groups: int, m: int, layers: list[tuple[int, int]]) -> list[Shape]:
    return [Shape(op, groups, m, n, k) for n, k in layers]


def _dense(*rows: int) -> list[Shape]:
    return [shape for m in rows for shape in _shapes("dense", 1, m, _LAYERS)]


def _blocks(models: list[tuple[int, int, int, int]], *tokens: int) -> list[BlockShape]:
    return [BlockShape(count, *widths) for widths in models for count in tokens]


def _expert_layers(op: str, layers: list[tuple[int, int, int]], *tokens: int) -> list[Shape]:
    return [Shape(op, experts, count, *widths) for experts, *widths in layers for count in tokens]


_LISTS = [
    Shape("list", 128, 64, 2048, 5120),
    Shape("list", 8, 1024, 4096, 4096),
    Shape("list", 16, 512, 1024, 1024),
]

SUITES = {
    "block_decode": Suite(_blocks(_BLOCKS, 1, 16, 64)),
    "block_prefill": Suite(_blocks(_BLOCKS, 256, 4096)),
    "behind_quantizer": Suite(
        [shape for block in _blocks(_BLOCKS[::2], 64, 256) for shape in block.products()]
    ),
    "decode": Suite(_dense(1, 16, 64)),
    "mid": Suite(_dense(128, 256, 512, 1024)),
    "prefill": Suite([*_dense(4096), Shape("dense", 1, 8192, 8192, 8192)]),
    "moe_decode": Suite(
        _shapes("masked", 32, 192, _EXPERT)
        + _shapes("masked", 8, 96, _EXPERT)
        + _shapes("masked", 32, 20, _EXPERT)
        + _shapes("masked", 6, 20, _EXPERT)
        + _shapes("contiguous", 256, 4, _EXPERT_SPLIT_8_WAYS)
        + _shapes("contiguous", 128, 8, _QWEN3_EXPERT)
    ),
    "moe_prefill": Suite(
        _shapes("contiguous", 4, 8192, _EXPERT)
        + _shapes("contiguous", 8, 4096, _EXPERT)
        + _shapes("contiguous", 32, 256, _EXPERT)
        + _shapes("contiguous", 256, 128, _EXPERT_SPLIT_8_WAYS)
        + _shapes("contiguous", 128, 256, _QWEN3_EXPERT)
    ),
    "batched": Suite(
        _shapes("batched", 8, 32, [(1024, 4096)])
        + _shapes("batched", 8, 4096, [(1024, 4096)])
        + _shapes("batched", 128, 64, [(512, 128), (128, 512)])
    ),
    "wgrad": Suite(
        [
            Shape("wgrad", 1, 4096, 7168, 4096),
            Shape("wgrad", 1, 7168, 2048, 4096),
            Shape("wgrad", 1, 2112, 7168, 4096),
            Shape("wgrad", 1, 576, 7168, 4096),
            Shape("wgrad", 1, 7168, 16384, 4096),
            Shape("k_grouped", 4, 4096, 7168, 8192),
            Shape("k_grouped", 8, 7168, 2048, 4096),
            Shape("k_grouped", 16, 4096, 7168, 2048),
            Shape("k_grouped", 64, 1536, 2048, 512),
        ]
    ),
    "list": Suite(_LISTS),
    "moe": Suite(_expert_layers("moe", _EXPERT_LAYERS, 1, 4, 32, 256, 1024, 4096)),
    "moe_skewed": Suite(_expert_layers("moe_skewed", _EXPERT_LAYERS, 32, 256, 4096)),
    "moe_parallel": Suite(_expert_layers("moe_parallel", _EIGHTHS_OF_LAYERS, 32, 256, 4096)),
    "train_mlp": Suite(
        [TrainShape.of_mlp(8192, 4096, 12288), TrainShape.of_mlp(16384, 2048, 6144)]
    ),
    "train_moe": Suite(
        [
            TrainShape("train_moe", 16384, 128, 2048, 768, 8),
            TrainShape("train_moe", 8192, 8, 7168, 2048, 4),
            TrainShape("train_moe", 24576, 128, 1536, 256, 8),
        ]
    ),
}

# A persistent Triton TMA kernel on an H100 SXM, in microseconds. It is not run here, so it counts
# as a peer only on that card.
RECORDED_TRITON_US = dict(zip(_LISTS, (509.51, 430.24, 39.34), strict=True))
RECORDED_ON = "H100 80GB HBM3"
