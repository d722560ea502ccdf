"""Products that real models make. The planner is fitted to some models, and judged on others."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

import octile
from octile._bench.suites import SUITES
from octile._measure import workloads
from octile._measure.shape import Shape
from tools.planner.expert_layer import ExpertLayer


class Model(NamedTuple):
    hidden: int
    attention: tuple[tuple[int, int], ...]  # the N of a layer that is split by rows, and its K
    heads_width: int
    mlp: int
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0


FITTED = {
    "DBRX": Model(6144, ((8192, 6144),), 6144, 10752, 16, 4, 10752),
    "DeepSeek-V2":
        Model(5120, ((24576, 1536), (2112, 5120), (576, 5120)), 16384, 12288, 160, 6, 1536),
    "DeepSeek-V2-Lite":
        Model(2048, ((3072, 2048), (4096, 512), (576, 2048)), 2048, 10944, 64, 6, 1408),
    "ERNIE-4.5-300B-A47B": Model(8192, ((10240, 8192),), 8192, 28672, 64, 8, 3584),
    "GLM-4.5": Model(5120, ((14336, 5120), (1024, 5120)), 12288, 12288, 160, 8, 1536),
    "GLM-4.5-Air": Model(4096, ((14336, 4096),), 12288, 10944, 128, 8, 1408),
    "Hunyuan-A13B": Model(4096, ((6144, 4096),), 4096, 3072, 64, 8, 3072),
    "Kimi-K2": Model(7168, ((12288, 1536), (16384, 512), (1536, 7168)), 8192, 18432, 384, 8, 2048),
    "Ling-mini-2.0": Model(2048, ((3072, 2048),), 2048, 5120, 256, 8, 512),
    "Llama-3.1-8B": Model(4096, ((6144, 4096),), 4096, 14336),
    "Llama-3.1-70B": Model(8192, ((10240, 8192), (1024, 8192)), 8192, 28672),
    "Llama-4-Maverick": Model(5120, ((7168, 5120),), 5120, 16384, 128, 1, 8192),
    "Mixtral-8x7B": Model(4096, ((6144, 4096),), 4096, 14336, 8, 2, 14336),
    "OLMoE-1B-7B": Model(2048, ((6144, 2048),), 2048, 1024, 64, 8, 1024),
    "Pangu-Ultra-MoE": Model(7680, ((24576, 1536), (2112, 7680)), 16384, 18432, 256, 8, 2048),
    "Qwen2-57B-A14B": Model(3584, ((4608, 3584),), 3584, 20480, 64, 8, 2560),
    "Qwen2.5-7B": Model(3584, ((4608, 3584), (512, 3584)), 3584, 18944),
    "Qwen3-0.6B": Model(1024, ((4096, 1024),), 2048, 3072),
    "Qwen3-32B": Model(5120, ((10240, 5120),), 8192, 25600),
    "Qwen3-235B-A22B": Model(4096, ((9216, 4096),), 8192, 12288, 128, 8, 1536),
    "Qwen3-Next-80B-A3B": Model(2048, ((9216, 2048),), 4096, 5120, 512, 10, 512),
}  # fmt: skip
HELD_OUT = {
    "Gemma-3-27B": Model(5376, ((8192, 5376),), 4096, 21504),
    "MiniMax-M2": Model(3072, ((8192, 3072),), 6144, 1536, 256, 8, 1536),
    "Qwen3-4B": Model(2560, ((6144, 2560),), 4096, 9728),
    "Qwen3-Coder-480B": Model(6144, ((14336, 6144),), 12288, 8192, 160, 8, 2560),
}

OPS = {
    "dense": 50, "dense_gated": 4, "masked": 10, "contiguous": 10, "offsets": 9, "gated": 6,
    "wgrad": 5, "moe": 4, "k_grouped": 2, "batched": 4, "list": 4,
}  # fmt: skip
# Larger products would take up the time, and differ only in having more rounds.
_MOST_PRODUCTS = 1e12
_MOST_BYTES = 1e9

_ROUTED_BUILDERS = {
    "masked": workloads.masked, "contiguous": workloads.contiguous, "gated": workloads.gated,
}  # fmt: skip


def _second_product(shape: Shape, device: torch.device) -> workloads.Workload:
    """It is timed inside its layer, since how early it can start depends on the first one."""
    layer = ExpertLayer(shape, device)
    work = layer.products[-1]
    work.octile["octile"] = work.contender(layer.run)
    return work


def _dense_gated(shape: Shape, device: torch.device) -> workloads.Workload:
    work = workloads.gated(shape, device, [shape.m])
    out = octile.quantize(work.out.bfloat16())
    weights = [workloads.pick(copy, 0) for copy in work.weights]
    work.octile["octile"] = work.contender(
        lambda copy: octile.gemm(work.a, weights[copy], out=out, gate=workloads.SWIGLU)
    )
    return work


class Case(NamedTuple):
    shape: Shape
    call: str = "octile"
    sizes: list[int] | None = None  # of routed groups
    num_sms: int | None = None

    def build(self, device: torch.device) -> workloads.Workload:
        if self.shape.op == "moe":
            return _second_product(self.shape, device)
        if self.shape.op == "gated" and self.sizes is None:
            return _dense_gated(self.shape, device)
        if self.sizes is None:
            work = workloads.build(self.shape, device)
        else:
            work = _ROUTED_BUILDERS[self.shape.op](self.shape, device, self.sizes)
        if self.num_sms:
            work.options["num_sms"] = self.num_sms
        return work


def _count(draw: random.Random, least: int, most: int) -> int:
    """As often a power of two as not."""
    exponent = draw.uniform(math.log2(least), math.log2(most))
    return round(math.pow(2, draw.choice([exponent, round(exponent)])))


def _dense_layer(draw: random.Random, model: Model) -> tuple[int, int]:
    ranks, hidden = draw.choice([1, 1, 2, 4, 8]), model.hidden
    by_rows = [*model.attention, (2 * model.mlp, hidden), (hidden, hidden)]
    by_columns = [(hidden, model.heads_width), (hidden, model.mlp)]
    return draw.choice(
        [(n // ranks, k) for n, k in by_rows] + [(n, k // ranks) for n, k in by_columns]
    )


def _routed(draw: random.Random, op: str, model: Model) -> Case:
    """The experts of one GPU, which has a share of them and of their width."""
    experts = max(2, model.experts // draw.choice([1, 1, 2, 4, 8, 16, 32]))
    width = model.expert_width // draw.choice([1, 1, 1, 2, 4, 8])
    n, k = draw.choice([(2 * width, model.hidden), (model.hidden, width)])
    if op == "k_grouped":
        return Case(Shape(op, experts, n, k, _count(draw, 128, 8192)))
    if op == "moe":
        return Case(Shape(op, experts, _count(draw, 1, 16), width, model.hidden))
    if op == "gated":
        n, k = width, model.hidden
    if op == "gated" and draw.random() < 0.25:
        rows, sizes = 1, [0] * experts
        for _ in range(_count(draw, 1, 32)):
            for expert in draw.sample(range(experts), min(model.top_k, experts)):
                sizes[expert] += 1
    else:
        ranges = [(2, 64), (64, 512)] + ([] if op == "masked" else [(128, 4096)])
        rows = round(2 ** draw.uniform(*map(math.log2, draw.choice(ranges))))
        sizes = workloads.group_sizes(experts, rows, draw.getrandbits(32))
    if op == "offsets":
        return Case(Shape("contiguous", experts, rows, n, k), "octile_offsets", sizes)
    return Case(Shape(op, experts, rows, n, k), sizes=sizes)


def _case(draw: random.Random, op: str, models: list[Model]) -> Case:
    if op == "dense_gated":
        model = draw.choice(models)
        width = model.mlp // draw.choice([1, 1, 2, 4, 8])
        return Case(Shape("gated", 1, _count(draw, 1, 2048), width, model.hidden))
    if op not in ("dense", "wgrad", "batched", "list"):
        return _routed(draw, op, draw.choice([model for model in models if model.experts]))
    n, k = _dense_layer(draw, draw.choice(models))
    if op == "wgrad":
        return Case(Shape(op, 1, n, k, _count(draw, 512, 16384)))
    if op == "dense":
        rows = _count(draw, *draw.choice([(1, 64), (64, 1024), (64, 1024), (1024, 16384)]))
        num_sms = draw.choice([64, 100, 112, 120]) if draw.random() < 0.04 else None
        return Case(Shape(op, 1, rows, n, k), num_sms=num_sms)
    if op == "batched" and draw.random() < 0.5:  # attention's heads
        n, k = draw.choice([(512, 128), (128, 512), (256, 512), (512, 192)])
    return Case(Shape(op, _count(draw, 2, 128), _count(draw, 4, 4096), n, k))


def _is_worth_timing(case: Case) -> bool:
    op, groups, m, n, k = case.shape
    weights = groups * n * k * (2 if op in ("gated", "moe") else 1)
    output = groups * m * n * (4 if op in ("wgrad", "k_grouped") else 2)
    is_benchmarked = any(case.shape in suite.shapes for suite in SUITES.values())
    return (
        weights * m <= _MOST_PRODUCTS
        and max(weights, output, groups * m * k) <= _MOST_BYTES
        and n % 16 == k % 16 == 0
        and not is_benchmarked
    )


def cases(models: dict[str, Model], seed: int, ops: Sequence[str] = tuple(OPS)) -> Iterator[Case]:
    """Endless, and none is a shape of the benchmark."""
    draw = random.Random(seed)
    while True:
        [op] = draw.choices(ops, [OPS[op] for op in ops])
        while not _is_worth_timing(case := _case(draw, op, list(models.values()))):
            pass
        yield case
