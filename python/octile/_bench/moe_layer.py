"""A whole expert layer's tensors, the choices of its calls, and its right answer."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import octile
from octile._measure import check, workloads
from octile._measure.shape import Shape
from octile._operands import BLOCK, Choices, Quantized, ceil_div

_PARALLEL_DEVICES = 8
# With this many rows each, nearly all experts are hit, and new choices would read the same weights.
_ROWS_THAT_HIT_ALL = 4
_LEAST_DRAWS = 32


class Weights(NamedTuple):
    gate_up: Quantized
    down: Quantized


def _weight(device: torch.device, *sizes: int) -> Quantized:
    """Its product with values of about 1 is about 1."""
    values = torch.randn(sizes, device=device, dtype=torch.bfloat16)
    return octile.quantize(values.mul_(sizes[-1] ** -0.5), (BLOCK, BLOCK))


def _pools(experts: int, top_k: int, is_skewed: bool) -> list[tuple[Tensor, int]]:
    """Sets of experts, and how many each token takes from each."""
    shuffled = torch.randperm(experts, device="cpu")
    if not is_skewed:
        return [(shuffled, top_k)]
    half, rest = top_k // 2, top_k - top_k // 2
    popular = min(max(ceil_div(experts, 10), half), experts - rest)
    return [(shuffled[:popular], half), (shuffled[popular:], rest)]


def _draw(pools: list[tuple[Tensor, int]], tokens: int, device: torch.device) -> Choices:
    parts = [
        pool.to(device)[torch.rand((tokens, len(pool)), device=device).topk(count).indices]
        for pool, count in pools
    ]
    ids = torch.cat(parts, dim=1).int()
    return Choices(ids, 1 - torch.rand(ids.shape, device=device) / 8)


class MoeLayer:
    """Calls take turns. Each turn has a copy of the weights and a set of choices."""

    def __init__(self, shape: Shape, device: torch.device, batch_invariant: bool) -> None:
        torch.manual_seed(0)
        self.shape, self._batch_invariant = shape, batch_invariant
        op, experts, tokens, width, hidden = shape
        self.x = torch.randn((tokens, hidden), device=device, dtype=torch.bfloat16)
        self._out = torch.empty_like(self.x)

        first = Weights(
            _weight(device, experts, 2 * width, hidden), _weight(device, experts, hidden, width)
        )
        self._expert_bytes = 3 * width * hidden
        extra = workloads.extra_copies(experts * self._expert_bytes) if self.x.is_cuda else 0
        self._copies = [first] + [
            Weights(*(Quantized(data.clone(), scales.clone()) for data, scales in first))
            for _ in range(extra)
        ]

        self.all_experts, self.expert_map = experts, None
        if op == "moe_parallel":  # this device has the first experts
            self.all_experts *= _PARALLEL_DEVICES
            self.expert_map = torch.arange(self.all_experts, device=device, dtype=torch.int32)
            self.expert_map[experts:] = -1
        top_k = min(workloads.LAYER_TOP_K, self.all_experts)
        self.rows_per_expert = tokens * top_k / self.all_experts
        draws = 1 if self.rows_per_expert >= _ROWS_THAT_HIT_ALL else _LEAST_DRAWS
        self.turns = ceil_div(draws, len(self._copies)) * len(self._copies)
        pools = _pools(self.all_experts, top_k, is_skewed=op == "moe_skewed")
        self._draws = [_draw(pools, tokens, device) for _ in range(self.turns if draws > 1 else 1)]

    def weights(self, turn: int) -> Weights:
        return self._copies[turn % len(self._copies)]

    def choices(self, turn: int) -> Choices:
        return self._draws[turn % len(self._draws)]

    def run_octile(self, turn: int) -> Tensor:
        return octile.moe(
            self.x,
            *self.weights(turn),
            *self.choices(turn),
            expert_map=self.expert_map,
            gate=workloads.SWIGLU,
            out=self._out,
            batch_invariant=self._batch_invariant,
        )

    def _local(self, ids: Tensor) -> Tensor:
        return ids[ids < self.shape.groups]

    def floor_us(self) -> float:
        """For reading the chosen experts' weights once, or for multiplying, in the mean call."""
        size = self._expert_bytes
        return statistics.mean(
            workloads.floor_us(len(ids.unique()) * size, len(ids) * size)
            for ids in (self._local(draw.ids) for draw in self._draws)
        )

    def expected(self) -> Tensor:
        """Of the first turn, with Octile's two quantizations."""
        ids, shares = self.choices(0)
        x = check.values(octile.quantize(self.x))
        sums = torch.zeros_like(x)
        for expert in self._local(ids).unique().tolist():
            tokens, slots = (ids == expert).nonzero().T
            gate_up, down = (check.values(workloads.pick(w, expert)) for w in self.weights(0))
            gate, up = (x[tokens] @ gate_up.T).chunk(2, dim=1)
            activations = check.values(octile.quantize(torch.nn.functional.silu(gate) * up))
            sums[tokens] += shares[tokens, slots, None] * (activations @ down.T)
        return sums

    def octile_is_right(self, expected: Tensor) -> bool:
        self._out.fill_(torch.nan)
        errors = (self.run_octile(0) - expected).abs()
        # An activation on the edge between two e4m3 values may fall either way.
        allowed = 0.02 * expected.abs() + 0.15 * expected.abs().mean(dim=1, keepdim=True)
        return bool((errors <= allowed).all())

    def peer_is_right(self, run: Callable[[int], Tensor], expected: Tensor) -> bool:
        errors = (run(0) - expected).norm(dim=1)
        # With other scales, a peer's roundings to e4m3 and ours leave their rows about 7% apart.
        allowed = 0.1 + 1.5 * min(self.shape.n, self.shape.k) ** -0.5
        return bool((errors <= allowed * expected.norm(dim=1)).all())
