"""Finds whether a module is a gated MLP, by running its forward method on stand-ins."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.proxy import GraphAppendingTracer, Proxy
from torch.nn import Module

from octile import Gate
from octile.nn._activation import Activation, matching_gate

_CONSTANTS = (
    types.NoneType, int, float, str, types.FunctionType, types.BuiltinFunctionType,
    functools.partial,
)  # fmt: skip


class GatedMlp(NamedTuple):
    """`down(gate(*inputs(x)))`, for as long as what the forward method relied on stays the same."""

    inputs: tuple[str, ...]
    """The gate's layer and up's, or one layer for both."""
    down: str
    gate: Gate
    children: dict[str, tuple[Module, object]]
    """The other children that it calls, each with its class's forward method."""
    settings: dict[tuple[str, str], object]
    """The attributes that it reads, by child and name. The module itself is the child ""."""
    reads_mode: bool
    """Whether it asks if it is training, as dropout does. It was told no."""


class _RefusedError(Exception):
    pass


class _StandIn:
    """Takes the place of `self`, so that a forward method can read and write nothing unnoticed."""

    def __init__(self, read: Callable[[str], object]) -> None:
        object.__setattr__(self, "read", read)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)

    def __setattr__(self, name: str, value: object) -> None:
        raise _RefusedError


class _Trial:
    def __init__(self, module: Module, inputs: tuple[str, ...], down: str) -> None:
        self._module, self._inputs, self._down = module, inputs, down
        self.children: dict[str, tuple[Module, object]] = {}
        self.settings: dict[tuple[str, str], object] = {}
        self.reads_mode = False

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
                raise _RefusedError
            return pending.pop(name)

        def read(name: str) -> object:
            if name in (*self._inputs, self._down):
                return functools.partial(layer, name)
            if (child := self._module._modules.get(name)) is None:
                return self._setting("", self._module, name)
            self.children[name] = child, type(child).forward
            return functools.partial(_run, child, functools.partial(self._setting, name, child))

        if _run(self._module, read, x) is not y or pending or len(hidden) != 1:
            raise _RefusedError
        return hidden[0]

    def _setting(self, child: str, owner: Module, name: str) -> object:
        if name == "training":
            self.reads_mode = True
            return False
        if not isinstance(value := getattr(owner, name), _CONSTANTS):
            raise _RefusedError
        self.settings[child, name] = value
        return value


def _run(module: Module, read: Callable[[str], object], x: object, /) -> object:
    forward = getattr(type(module), "_unfused_class", type(module)).forward
    code = list(dis.get_instructions(forward))
    outer = [forward.__globals__.get(each.argval) for each in code if "GLOBAL" in each.opname]
    has_inner = any(map(inspect.iscode, forward.__code__.co_consts))
    # A variable outside the module could change unnoticed, or collect the activations.
    if forward.__closure__ or has_inner or not all(map(inspect.ismodule, outer)):
        raise _RefusedError
    # A scope, such as autocast's, would not reach the fused products.
    if any("WITH" in each.opname.split("_") for each in code):
        raise _RefusedError
    return forward(_StandIn(read), x)


def _gate_of(activation: Activation) -> Gate | None:
    graph = Graph()
    symbol: Any = Proxy(graph.placeholder("sums"), GraphAppendingTracer(graph))
    activation(symbol, symbol)  # raises if a branch depends on the tensors

    # `matching_gate` tries only matrices, and ignores the result's type.
    batch = torch.arange(24, dtype=torch.float64, device="cpu").view(2, 3, 4)
    matrix, result = batch.flatten(0, 1), activation(batch, batch)
    if (result.shape, result.dtype) != (batch.shape, batch.dtype):
        return None
    if not torch.allclose(result.flatten(0, 1), activation(matrix, matrix)):
        return None
    return matching_gate(activation, batch.device)


def find_gated_mlp(module: Module, layers: list[str]) -> GatedMlp | None:
    """`layers` are the children that multiply. They are never called."""
    if len(layers) not in (2, 3):
        return None
    for *inputs, down in itertools.permutations(layers):
        trial = _Trial(module, tuple(inputs), down)
        try:
            gate = _gate_of(trial.activation)
        except Exception:  # any other kind of module fails in a way of its own
            continue
        if gate is not None and gate.activation != "relu2":
            gate = gate._replace(quantized_apart=False)
            found = trial.children, trial.settings, trial.reads_mode
            return GatedMlp(tuple(inputs), down, gate, *found)
    return None
