"""A training step's tensors, its right answer, and the ways to compute it.

A step is the forward and the backward pass of a SwiGLU MLP or expert layer with BF16 weights.
"""

import functools
import gc
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module, functional

from octile import nn
from octile._bench import torchao_layers
from octile._measure import workloads
from octile._measure.shape import TrainShape
from octile._operands import BLOCK

Forward = Callable[..., Tensor]
"""Takes the input, and for experts also the choices and their weights."""


def _swiglu(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, 1)
    return functional.silu(gate) * up


def _plain_mlp(gate_up: Tensor, down: Tensor, x: Tensor) -> Tensor:
    return _swiglu(x @ gate_up.T) @ down.T


def _grouped_experts(gate_up: Tensor, down: Tensor, x: Tensor, ids: Tensor, mix: Tensor) -> Tensor:
    sorted_ids, choice_of_row = ids.flatten().sort(stable=True)
    every_id = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)
    rows = x.index_select(0, choice_of_row // ids.shape[1])
    hidden = _swiglu(torch._grouped_mm(rows, gate_up.mT, ends))
    chosen = torch._grouped_mm(hidden, down.mT, ends).index_select(0, choice_of_row.argsort())
    return (chosen.view(*ids.shape, -1) * mix.to(x.dtype)[..., None]).sum(1)


def _errors_are_small(
    actual: Tensor, expected: Tensor, tile: tuple[int, int], share: float
) -> bool:
    """Tile by tile, since one overall figure would let a wrong tile through."""

    def power(matrix: Tensor) -> Tensor:
        sizes = tuple(map(min, tile, matrix.shape))
        return functional.avg_pool2d(matrix.square()[None], sizes, ceil_mode=True)

    if expected.ndim == 3:
        pairs = zip(actual, expected, strict=True)
        return all(_errors_are_small(ours, right, tile, share) for ours, right in pairs)
    signal = power(expected)
    # Where a tile's terms cancel, its error is still a typical tile's.
    return bool((power(actual - expected) <= share**2 * signal.maximum(signal.mean())).all())


class TrainingStep:
    def __init__(self, shape: TrainShape, device: torch.device) -> None:
        torch.manual_seed(0)
        self.shape = shape
        _, tokens, experts, hidden, width, top_k = shape
        self.x = torch.randn((tokens, hidden), device=device, dtype=torch.bfloat16)
        self.grad = torch.randn_like(self.x)
        self.layer: Module
        self.routing: tuple[Tensor, ...] = ()
        if shape.op == "train_moe":
            self.layer = nn.Experts(experts, hidden, width, device, torch.bfloat16)
            ids = torch.rand((tokens, experts), device=device).topk(top_k).indices
            self.routing = ids, 1 - torch.rand(ids.shape, device=device) / 8
        else:
            self.layer = nn.GatedMLP(hidden, width, False, device, torch.bfloat16)
        self._weights = list(self.layer.parameters())
        for weight in self._weights:  # so that values stay near 1
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        self._leaves = [each.requires_grad_() for each in (self.x, *self.routing[1:])]

    def contenders(self) -> dict[str, Forward]:
        """All share the same weights. Compiling for the CPU would take a C++ compiler."""
        plain = _grouped_experts if self.routing else _plain_mlp
        forwards: dict[str, Forward] = {
            "octile": self.layer,
            "bf16": functools.partial(plain, *self._weights),
        }
        if self.x.is_cuda:
            torch.compiler.reset()  # or a run of many shapes would reach the limit on recompiling
            forwards |= torchao_layers.contenders(self.shape, *self._weights)
            compile = functools.partial(torch.compile, fullgraph=True, dynamic=False)
            forwards["octile_compiled"] = compile(self.layer)
            forwards["bf16_compiled"] = functools.partial(compile(plain), *self._weights)
        return forwards

    def run(self, forward: Forward, turn: int = 0) -> list[Tensor]:
        """The output, and the gradients of the input, the choices' weights and both weights."""
        y = forward(self.x, *self.routing)
        return [y.detach(), *torch.autograd.grad(y, [*self._leaves, *self._weights], self.grad)]

    def floor_us(self) -> float:
        """For three products with each weight, and for reading it and writing its gradient."""
        size = 3 * self.shape.hidden * self.shape.intermediate
        rows = self.shape.tokens * self.shape.top_k
        return workloads.floor_us(4 * size * self.shape.experts, 3 * size * rows)

    def peak_bytes(self, forward: Forward) -> int:
        """What a step holds on a GPU beyond its weights, its input and its output's gradient."""
        device = self.x.device
        # Whatever was freed during the step would hide a part of its peak. That is any garbage,
        # and what autograd's thread holds of its previous pass.
        leaf = torch.ones((), device=device, requires_grad=True)
        torch.autograd.grad(2 * leaf, leaf)
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        self.run(forward)
        return torch.cuda.max_memory_allocated(device) - before

    def expected(self) -> list[Tensor]:
        """As `run`, in FP32 with nothing quantized, and an expert at a time."""

        def mlp(*parts: Tensor) -> list[Tensor]:
            *values, grad = (part.detach().float() for part in parts)
            gate_up, down, x = (each.requires_grad_() for each in values)
            y = _plain_mlp(gate_up, down, x)
            return [y.detach(), *torch.autograd.grad(y, [x, gate_up, down], grad)]

        if not self.routing:
            return mlp(*self._weights, self.x, self.grad)
        (gate_up, down), ids, mix = self._weights, self.routing[0], self.routing[1].detach()
        likes = self.x, self.x, mix, gate_up, down
        y, x_grad, mix_grad, gate_up_grad, down_grad = totals = [
            torch.zeros_like(like, dtype=torch.float32) for like in likes
        ]
        for expert in range(self.shape.experts):
            tokens, slots = (ids == expert).nonzero().T
            shares, grad = mix[tokens, slots, None], self.grad[tokens].float()
            outputs, rows_grad, gate_up_grad[expert], down_grad[expert] = mlp(
                gate_up[expert], down[expert], self.x[tokens], shares * grad
            )
            y[tokens] += shares * outputs
            x_grad[tokens] += rows_grad
            mix_grad[tokens, slots] = (outputs * grad).sum(1)
        return totals

    def is_right(self, forward: Forward, expected: list[Tensor]) -> bool:
        _, _, _, hidden, width, top_k = self.shape
        tiles = [(1, hidden)] * 2 + [(BLOCK, top_k)] * bool(self.routing) + [(BLOCK, BLOCK)] * 2
        # Rounding to e4m3 leaves about 7% in a gradient. Narrow tiles stray further from that.
        share = 0.1 + 1.5 * min(hidden, width, BLOCK) ** -0.5
        return all(
            _errors_are_small(*each, share)
            for each in zip(self.run(forward), expected, tiles, strict=True)
        )
