"""Finds the `Gate` that computes a model's activation, by trying the activation out.

Families spell the same function in many ways, and different ones alike, so no attribute tells.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.proxy import GraphAppendingTracer, Proxy
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from octile import Gate

Activation = Callable[[Tensor, Tensor], Tensor]
"""A function of gate and up, which it must not write to."""

_HUGE = 1e4
_PRECISELY: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}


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
def matching_gate(activation: Activation, width: int) -> Gate | None:
    """One with the same values and the same gradients, on rows of `width` elements."""
    graph = Graph()
    symbol: Any = Proxy(graph.placeholder("sums"), GraphAppendingTracer(graph))
    try:
        activation(symbol, symbol)  # raises if a branch depends on the tensors
        candidates = _candidates(activation)
        for gate, up in _trial_inputs(width):
            expected = _with_plain_gradient(activation, gate, up)
            candidates = [
                each for each in candidates if _is_close(apply_gate(each, gate, up), expected)
            ]
    except Exception:  # any other kind of function fails in a way of its own
        return None
    return next(iter(candidates), None)


def _trial_inputs(width: int) -> list[Sequence[Tensor]]:
    """Pairs of all magnitudes, and then a batch, in case a value's place matters."""
    magnitudes = torch.logspace(-2, math.log10(_HUGE), 48, **_PRECISELY)
    values = torch.cat([-magnitudes, magnitudes, magnitudes.new_full((1,), math.nan)])
    batch = torch.linspace(1, 3, 6 * width, **_PRECISELY).view(2, 3, width)
    return [torch.meshgrid(values, values, indexing="ij"), (batch, batch.flip(-1))]


def _with_plain_gradient(activation: Activation, *inputs: Tensor) -> Tensor | None:
    followed = [each.clone().requires_grad_() for each in inputs]
    with _GradientWatch() as watch:
        result = activation(*followed)
    return None if watch.is_altered else result


def _is_close(actual: Tensor, expected: Tensor | None) -> bool:
    if expected is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return torch.allclose(actual, expected, rtol=1e-5, atol=1e-7, equal_nan=True)


def _candidates(activation: Activation) -> list[Gate]:
    """Solves for the parameters, supposing that the activation has `Gate`'s form."""
    up = torch.tensor([[0, 0.5, _HUGE]], **_PRECISELY)
    at_zero, at_half, at_huge = activation(torch.full_like(up, 0.5), up)[0]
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
