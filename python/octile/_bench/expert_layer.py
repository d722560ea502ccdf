"""A whole expert layer, against its peers' two products alone on the same routing."""

from collections.abc import Callable

import torch
from torch import Tensor

import octile
from octile._measure import check, workloads
from octile._measure.shape import Shape


class ExpertLayer:
    """The shape is (experts, tokens, intermediate, hidden). Tokens choose experts at random."""

    def __init__(self, shape: Shape, device: torch.device, batch_invariant: bool) -> None:
        self.batch_invariant = batch_invariant
        torch.manual_seed(0)
        _, experts, tokens, width, hidden = shape
        self.x = torch.randn((tokens, hidden), device=device, dtype=torch.bfloat16)
        scores = torch.rand((tokens, experts), device=device)
        self.weights, ids = scores.topk(min(workloads.LAYER_TOP_K, experts))
        self.ids = ids.int()
        self.out = torch.empty_like(self.x)
        sizes = ids.flatten().bincount(minlength=experts).tolist()
        self.products = [
            workloads.contiguous(Shape("contiguous", experts, 1, n, k), device, sizes)
            for n, k in ((2 * width, hidden), (hidden, width))
        ]
        self.copies = max(len(product.weights) for product in self.products)

    def run(self, copy: int) -> None:
        gate_up, down = (work.weights[copy % len(work.weights)] for work in self.products)
        octile.moe(
            self.x,
            gate_up,
            down,
            self.ids,
            self.weights,
            gate=workloads.SWIGLU,
            out=self.out,
            batch_invariant=self.batch_invariant,
        )

    def in_turn(self, runs: list[Callable[[int], object]]) -> Callable[[int], object]:
        """Joins a peer's calls for the two products."""
        pairs = list(zip(runs, self.products, strict=True))
        return lambda copy: [run(copy % len(work.weights)) for run, work in pairs]

    def floor_us(self) -> float:
        """For reading the chosen experts' weights once, or for multiplying."""
        sizes = self.products[0].sizes
        expert_size = sum(work.shape.n * work.shape.k for work in self.products)
        return workloads.floor_us(sum(map(bool, sizes)) * expert_size, sum(sizes) * expert_size)

    def _expected(self) -> Tensor:
        x = check.values(octile.quantize(self.x))
        sums = torch.zeros_like(x)
        for expert in self.ids.unique().tolist():
            tokens, slots = (self.ids == expert).nonzero().T
            gate_up, down = (
                check.values(workloads.pick(work.weights[0], expert)) for work in self.products
            )
            gate, up = (x[tokens] @ gate_up.T).chunk(2, dim=1)
            activations = check.values(octile.quantize(torch.nn.functional.silu(gate) * up))
            sums[tokens] += self.weights[tokens, slots, None] * (activations @ down.T)
        return sums

    def is_right(self) -> bool:
        expected = self._expected()
        self.out.fill_(torch.nan)
        self.run(0)
        # An activation on the edge between two e4m3 values may fall either way.
        allowed = 0.02 * expected.abs() + 0.15 * expected.abs().mean(dim=1, keepdim=True)
        return bool(((self.out - expected).abs() <= allowed).all())
