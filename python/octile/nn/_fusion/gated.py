"""Finds whether a module is a gated MLP, by running its forward method on stand-ins."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from octile import Gate
from octile.nn._activation import matching_gate
from octile.nn._fusion.trial import RefusedError, Reliance, Trial, own_forward, run


class GatedMlp(NamedTuple):
    """`down(gate(*inputs(x)))`, for as long as what the forward method relied on stays the same."""

    inputs: tuple[str, ...]
    """The gate's layer and up's, or one layer for both."""
    down: str
    gate: Gate
    reliance: Reliance


class _MlpTrial(Trial):
    def __init__(self, module: Module, inputs: tuple[str, ...], down: str) -> None:
        super().__init__(module)
        self._inputs, self._down = inputs, down

    def activation(self, gate: Tensor, up: Tensor) -> Any:
        """What the module gives its last layer, if its first ones return these."""
        # Neither is a tensor, so the method can do nothing but pass them on.
        x, y = object(), object()
        sums = [gate.clone(), up.clone()] if len(self._inputs) == 2 else [torch.cat([gate, up], -1)]
        pending, hidden = dict(zip(self._inputs, sums, strict=True)), []

        def layer(name: str, argument: object, /) -> object:
            if name == self._down:
                hidden.append(argument)
                return y
            if argument is not x:
                raise RefusedError
            return pending.pop(name)

        def read(name: str) -> object:
            is_layer = name in (*self._inputs, self._down)
            return functools.partial(layer, name) if is_layer else self.read(name)

        if run(own_forward(self._module), read, x) is not y or pending or len(hidden) != 1:
            raise RefusedError
        return hidden[0]


def find_gated_mlp(module: Module, layers: list[str]) -> GatedMlp | None:
    """`layers` are the children that multiply. They are never called."""
    if len(layers) not in (2, 3):
        return None
    for *inputs, down in itertools.permutations(layers):
        trial = _MlpTrial(module, tuple(inputs), down)
        gate = matching_gate(trial.activation, _input_width(module._modules[down]))
        if gate is not None and gate.activation != "relu2":
            gate = gate._replace(quantized_apart=False)
            return GatedMlp(tuple(inputs), down, gate, trial.reliance())
    return None


def _input_width(layer: Any) -> int:
    layer = layer._modules.get("base_layer", layer)
    return int(layer._held("weight").shape[0 if layer._formats["weight"].transposed else 1])
