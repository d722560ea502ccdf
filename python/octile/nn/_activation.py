"""Finds the `Gate` that computes a model's activation, by trying the activation out.

Families spell the same function in many ways, and different ones alike, so no attribute tells.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from octile import Gate

Activation = Callable[[Tensor, Tensor], Tensor]
"""A function of gate and up."""

_HUGE = 1e4


class _GradientWatch(TorchFunctionMode):
    """Equal values mean equal gradients, unless a step detaches, has a hook or has its own rule.

    Running a backward pass instead would start threads that a forked process cannot use.
    """

    is_altered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        had_gradient = any(each.requires_grad for each in _floats((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        # An autograd function's forward method also runs without gradients.
        has_gradient = torch.is_grad_enabled() and all(t.requires_grad for t in _floats(result))
        self.is_altered |= func is Tensor.register_hook or (had_gradient and not has_gradient)
        return result


def _floats(tree: object) -> list[Tensor]:
    tensors = (each for each in tree_leaves(tree) if isinstance(each, Tensor))
    return [each for each in tensors if each.is_floating_point()]


@torch.inference_mode(False)
def matching_gate(activation: Activation, device: torch.device) -> Gate | None:
    """One with the same values and the same gradients."""
    magnitudes = torch.logspace(-2, math.log10(_HUGE), 48, dtype=torch.float64, device=device)
    values = torch.cat([-magnitudes, magnitudes, magnitudes.new_full((1,), math.nan)])
    gate, up = (grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij"))
    followed = [grid.clone().requires_grad_().clone() for grid in (gate, up)]  # may be written
    with _GradientWatch() as watch:
        expected = activation(*followed)
    if watch.is_altered:
        return None
    for candidate in _candidates(activation, device):
        actual = apply_gate(candidate, gate, up)
        if torch.allclose(actual, expected.double(), rtol=1e-5, atol=1e-7, equal_nan=True):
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
