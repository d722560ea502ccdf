"""The gated MLP layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from octile import Gate
from octile._operands import SWIGLU
from octile._runtime.native import activation_parts
from octile.nn._activation import apply_gate
from octile.nn._fusion.calls import are_fusible, has_global_hooks, projections_of
from octile.nn._gated.dense import fused_mlp
from octile.nn._linear import Linear
from octile.nn._multiply import output_dtype
from octile.nn._training.recipe import Recipe

_NAMES = "gate_up_proj", "down_proj"


class GatedMLP(Module):
    """`down_proj(activation(gate_up_proj(input)))`, of two `Linear` layers.

    It runs as one autograd function if `intermediate_size` is a multiple of 128. It calls the
    layers instead if they have hooks, adapters or DTensors, or want BF16 weight gradients.

    Args:
        gate: The activation. `gate_up_proj` has the gate's rows first.

    The other arguments are as in `Linear`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        gate: Gate = SWIGLU,
        trainable: bool = True,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        parts = activation_parts()
        if not isinstance(gate, Gate):
            raise TypeError(f"GatedMLP: gate is {gate!r}; it must be an octile.Gate")
        if gate.activation not in parts:
            raise ValueError(
                f"GatedMLP: gate's activation is {gate.activation!r}; "
                f"it must be one of {', '.join(parts)}"
            )
        self.gate = gate
        options: Any = {"device": device, "dtype": dtype, "trainable": trainable, "recipe": recipe}
        width = parts[gate.activation] * intermediate_size
        self.gate_up_proj = Linear(hidden_size, width, bias, **options)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, **options)

    def forward(self, input: Tensor) -> Tensor:
        is_fusible = not has_global_hooks() and are_fusible(self, _NAMES, self.gate, input)
        if is_fusible and (projections := projections_of(self, _NAMES)) is not None:
            return fused_mlp(input, projections, self.gate, output_dtype(input))
        sums = self.gate_up_proj(input)
        gate, up = (sums, sums) if self.gate.activation == "relu2" else sums.chunk(2, -1)
        y: Tensor = self.down_proj(apply_gate(self.gate, gate, up))
        return y

    def extra_repr(self) -> str:
        return "" if self.gate == SWIGLU else f"gate={self.gate}"
