"""An expert layer on one routing, in which the planner's sweeps time its second product."""

import torch

import octile
from octile._measure import workloads
from octile._measure.shape import Shape


class ExpertLayer:
    """The shape is (experts, tokens, intermediate, hidden). Tokens choose experts at random."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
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
        )
