"""Modules that `convert` fuses, and a count of the operations that they run."""

import collections

import torch

import octile
from octile import convert

HIDDEN = 128
FUSED = {"quantize": 1, "gemm": 3, "gate_quantize": 1}
SHARED = {"quantize": 2, "gemm": 3}
APART = {"quantize": 3, "gemm": 3}


class Mlp(torch.nn.Module):
    """The names say nothing, and are in no useful order."""

    def __init__(self, act=None, width=256):
        super().__init__()
        self.a = torch.nn.Linear(width, HIDDEN)
        self.b, self.c = (torch.nn.Linear(HIDDEN, width) for _ in range(2))
        self.act, self.scale, self.drop = act or torch.nn.SiLU(), 1.0, torch.nn.Dropout(0.5)

    def forward(self, x):
        return self.a(self.drop(self.act(self.c(x)) * self.b(x) * self.scale))


class JoinedMlp(torch.nn.Module):
    def __init__(self, act=None, width=256):
        super().__init__()
        self.both, self.down = torch.nn.Linear(HIDDEN, 2 * width), torch.nn.Linear(width, HIDDEN)
        self.act = act or torch.nn.SiLU()

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(up * self.act(gate))


class Projections(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(HIDDEN, HIDDEN) for _ in range(3))
        self.norm = torch.nn.ReLU(inplace=True)

    def forward(self, x, other=None):
        shape = *x.shape[:-1], 2, -1
        q = self.norm(self.q(x).view(shape))
        k = self.k(x).view(shape)
        x = self.v(x).view(shape)
        return q + k * x


def counting_runner(monkeypatch):
    """Its function gives a call's result without gradients, and how often each operation ran."""
    counts = collections.Counter()

    def counting(name, operation):
        def call(first, *args, **kwargs):
            quantizes_too = name == "gemm" and isinstance(first, torch.Tensor)
            counts.update([name, "quantize"] if quantizes_too else [name])
            return operation(first, *args, **kwargs)

        return call

    for name in FUSED:
        monkeypatch.setattr(octile, name, counting(name, getattr(octile, name)))

    def run(function, *args, mode=torch.no_grad, **kwargs):
        counts.clear()
        with mode():
            return function(*args, **kwargs), dict(counts)

    return run


def converted(module, **options):
    return convert(module, **options).eval()


def unfused(module, *args):
    """What the module's own class computes, with the same layers."""
    with torch.no_grad():
        return getattr(module, "_unfused_class", type(module)).forward(module, *args)


def tokens(*leading, dtype=torch.float32):
    return 3 * torch.randn(*(leading or (2, 20)), HIDDEN, dtype=dtype)
