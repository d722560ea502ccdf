"""A decoder block's tensors, its right answer, and the ways to compute it.

A block's output is the next call's `x`. But the first sum always takes the same `residual`, so the
values neither grow nor collapse, however often the block is replayed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import octile
from octile._measure import check, glue, workloads
from octile._measure.shape import BlockShape
from octile._operands import BLOCK, Quantized, ceil_div

Multiply = Callable[[Quantized, Quantized, Tensor], object]


class Weights(NamedTuple):
    qkv: Quantized
    output: Quantized
    gate_up: Quantized
    down: Quantized


class _Inputs(NamedTuple):
    """The products' quantized inputs. The first serves both of those that follow a norm."""

    normed: Quantized
    attended: Quantized
    activated: Quantized


def _weight(n: int, k: int, device: torch.device) -> Quantized:
    """Its product with values of about 1 is about 1."""
    values = torch.randn((n, k), device=device, dtype=torch.bfloat16)
    return octile.quantize(values.mul_(k**-0.5), (BLOCK, BLOCK))


class Block:
    def __init__(self, shape: BlockShape, device: torch.device, options: dict[str, Any]) -> None:
        def random(*sizes: int) -> Tensor:
            return torch.randn(sizes, device=device, dtype=torch.bfloat16)

        torch.manual_seed(0)
        self.shape, self._options = shape, options
        tokens, hidden, qkv, attention, intermediate = shape
        first = Weights(*(_weight(each.n, each.k, device) for each in shape.products()))
        extra = workloads.extra_copies(shape.weight_count()) if device.type == "cuda" else 0
        self.weights = [first] + [
            Weights(*(Quantized(data.clone(), scales.clone()) for data, scales in first))
            for _ in range(extra)
        ]
        self.gains = [1 + 0.1 * random(hidden) for _ in range(2)]
        self._first_x, self.residual = random(tokens, hidden), random(tokens, hidden)

        self.x, self.total = self._first_x.clone(), random(tokens, hidden)
        self.qkv, self.attended = random(tokens, qkv), random(tokens, attention)
        self.gate_up = random(tokens, 2 * intermediate)
        widths = hidden, attention, intermediate
        self._glue_inputs = _Inputs(*(glue.new_quantized(tokens, k, device) for k in widths))
        self._inputs = _Inputs(
            *(
                Quantized(data, scales.new_empty((tokens, ceil_div(k, BLOCK))))
                for (data, scales), k in zip(self._glue_inputs, widths, strict=True)
            )
        )

    def run_octile(self, copy: int, gated_epilogue: bool = False) -> None:
        w, x, total, options = self.weights[copy], self.x, self.total, self._options
        normed, _, activated = self._inputs
        octile.add_rms_norm_quantize(x, self.residual, self.gains[0], glue.EPS, out=(normed, total))
        octile.gemm(normed, w.qkv, out=self.qkv, **options)
        self._attend()
        octile.gemm(self.attended, w.output, out=x, **options)
        octile.add_rms_norm_quantize(x, total, self.gains[1], glue.EPS, out=(normed, total))
        if gated_epilogue:
            octile.gemm(normed, w.gate_up, out=activated, gate=workloads.SWIGLU, **options)
        else:
            octile.gemm(normed, w.gate_up, out=self.gate_up, **options)
            octile.gate_quantize(self.gate_up, out=activated)
        octile.gemm(activated, w.down, out=x, **options)

    def run_with_glue(self, multiply: Multiply, dependent: bool, copy: int) -> None:
        """As an engine does with DeepGEMM."""
        w, x, total = self.weights[copy], self.x, self.total
        normed, attended, activated = self._glue_inputs
        glue.add_rms_norm_quantize(x, self.residual, self.gains[0], normed, total, dependent)
        multiply(normed, w.qkv, self.qkv)
        self._attend()
        glue.quantize(self.attended, attended, dependent)
        multiply(attended, w.output, x)
        glue.add_rms_norm_quantize(x, total, self.gains[1], normed, total, dependent)
        multiply(normed, w.gate_up, self.gate_up)
        glue.swiglu_quantize(self.gate_up, activated, dependent)
        multiply(activated, w.down, x)

    def _attend(self) -> None:
        """An ordinary kernel. `copy_` would not be one where the queries are contiguous."""
        if glue.obstacle(self.x.device):
            torch.mul(self.qkv[:, : self.shape.attention], 1, out=self.attended)
        else:
            glue.copy(self.qkv, self.attended)

    def floor_us(self) -> float:
        count = self.shape.weight_count()
        return workloads.floor_us(count, self.shape.tokens * count)

    def expected(self) -> Tensor:
        """In FP32, with nothing quantized but the weights."""

        def norm(rows: Tensor, gain: Tensor) -> Tensor:
            return torch.nn.functional.rms_norm(rows, gain.shape, gain.float(), glue.EPS)

        w = self.weights[0]
        total = self._first_x.float() + self.residual.float()
        qkv = norm(total, self.gains[0]) @ check.values(w.qkv).T
        total += qkv[:, : self.shape.attention] @ check.values(w.output).T
        gate, up = (norm(total, self.gains[1]) @ check.values(w.gate_up).T).chunk(2, dim=1)
        return (torch.nn.functional.silu(gate) * up) @ check.values(w.down).T

    def is_right(self, run: Callable[[int], object], expected: Tensor) -> bool:
        # So that no step can pass on what an earlier contender left.
        scales = [each.scales for each in (*self._inputs, *self._glue_inputs)]
        for tensor in (self.total, self.qkv, self.attended, self.gate_up, *scales):
            tensor.fill_(torch.nan)
        self.x.copy_(self._first_x)
        run(0)
        errors = (self.x - expected).norm(dim=1)
        # Four roundings to e4m3 leave about 5% in a row. Narrow rows stray further from that.
        allowed = 0.08 + 1.5 * min(self.shape[1:]) ** -0.5
        return bool((errors <= allowed * expected.norm(dim=1)).all())
