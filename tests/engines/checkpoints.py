"""Layers as a checkpoint holds them, and what they should compute, in FP64."""

import torch

import oracle
from octile import Gate
from stand_in_gpu import DEVICE

# Rounding the hidden units to e4m3 costs about 0.027. A misplaced scale costs ten times that.
EXPERT_ERROR = 0.04
# Half a unit in BF16's last place is at most 2^-8.
ROUNDING_ERROR = 2**-8


def tokens(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(DEVICE, dtype)


def matrix(*shape):
    """Its blocks' scales differ widely, and are no powers of two."""
    *leading, rows, columns = shape
    scales = 2 ** (4 * torch.rand(*leading, oracle.blocks(rows), oracle.blocks(columns)))
    data = (torch.randn(*shape) * 64).clamp(-448, 448).to(oracle.E4M3)
    return data.to(DEVICE), (scales / (512 * columns**0.5)).to(DEVICE)


def linear(x, weight, bias=None, power_of_two=False):
    rows = oracle.quantize(x.reshape(-1, x.shape[-1]), power_of_two=power_of_two)
    y = oracle.product(rows, weight).view(*x.shape[:-1], len(weight[0]))
    return y if bias is None else y + bias


def same_bits(actual, expected):
    return torch.equal(*(each.contiguous().view(torch.uint8) for each in (actual, expected)))


class Experts:
    def __init__(self, width=256, hidden=256, count=8, top_k=2, gate=None, has_bias=False):
        self.width, self.hidden, self.count, self.top_k = width, hidden, count, top_k
        self.gate = gate or Gate()
        shapes = {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}
        if self.gate.activation == "relu2":
            del shapes["w3"]
        self.weights = {name: matrix(count, *shape) for name, shape in shapes.items()}
        self.biases = {name: tokens(count, shape[0]) for name, shape in shapes.items() if has_bias}

    def route(self, logits):
        """A token of NaNs stands for padding, to which the engines' routers give the id -1."""
        weights, ids = logits.float().softmax(-1).topk(self.top_k)
        return weights, ids.int().masked_fill(weights.isnan(), -1)

    def _project(self, name, rows, ids):
        y = oracle.grouped_product(rows, self.weights[name], ids)
        return y + self.biases[name][ids] if self.biases else y

    def __call__(self, x, logits, weigh_inputs=False):
        weights, ids = self.route(logits)
        rows, ids = x.repeat_interleave(self.top_k, 0), ids.flatten().long()
        if weigh_inputs:
            rows, weights = rows * weights.view(-1, 1).to(x.dtype), torch.ones_like(weights)
        first = [name for name in self.weights if name != "w2"]
        sums = torch.cat([self._project(name, oracle.quantize(rows), ids) for name in first], -1)
        y = self._project("w2", (oracle.gated(sums, self.gate), None), ids)
        return (y.view(len(x), self.top_k, -1) * weights[..., None]).sum(1)
