"""Finds the `Gate` that computes a model's activation, by trying the activation out.

Families spell the same function in many ways, and different ones alike, so no attribute tells.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from octile import Gate

Activation = Callable[[Tensor, Tensor], Tensor]
"""A function of gate and up."""

_HUGE = 1e4


def matching_gate(activation: Activation, device: torch.device) -> Gate | None:
    magnitudes = torch.logspace(-2, math.log10(_HUGE), 48, dtype=torch.float64, device=device)
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = (grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij"))
    expected = activation(gate, up).double()
    for candidate in _candidates(activation, device):
        if torch.allclose(apply_gate(candidate, gate, up), expected, rtol=1e-5, atol=1e-7):
            return candidate
    return None


def _candidates(activation: Activation, device: torch.device) -> list[Gate]:
    """Solves for the parameters, supposing that the activation has `Gate`'s form."""
    up = torch.tensor([[0, 0.5, _HUGE]], dtype=torch.float64, device=device)
    at_zero, at_half, at_huge = activation(torch.full_like(up, 0.5), up)[0].double()
    slope = 2 * (at_half - at_zero)
    beta = at_zero / slope
    solved = 2 * torch.logit(2 * slope), beta, at_huge / slope - beta
    alpha, beta, limit = (round(value.item(), 4) + 0.0 for value in solved)
    cap = limit if limit < _HUGE / 2 else None
    return [Gate(alpha, beta, cap), Gate(1.0, beta, cap, "gelu_tanh"), Gate(activation="relu2")]


def apply_gate(gate: Gate, g: Tensor, u: Tensor) -> Tensor:
    if gate.activation == "relu2":
        return g.relu().square()
    if gate.limit is not None:
        g, u = g.clamp(max=gate.limit), u.clamp(-gate.limit, gate.limit)
    if gate.activation == "gelu_tanh":
        return functional.gelu(g, approximate="tanh") * (u + gate.beta)
    if (gate.alpha, gate.beta) == (1, 0):
        return functional.silu(g) * u
    return g * torch.sigmoid(gate.alpha * g) * (u + gate.beta)
