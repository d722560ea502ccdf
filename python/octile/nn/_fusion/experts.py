"""Finds an expert block's activation, and tells whether it is still the one that was found."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from octile import Gate
from octile.nn._activation import matching_gate
from octile.nn._fusion.calls import is_bare


def gate_of(block: Any, device: torch.device) -> Gate | None:
    """The block's activation, if `octile.moe` has it."""

    def activation(gate: Tensor, up: Tensor) -> Any:
        if not block.has_gate:
            return block.act_fn(gate)
        axis = -2 if getattr(block, "is_concatenated", True) else -1
        return block._apply_gate(torch.stack([gate, up], axis).flatten(-2))

    # An activation or a norm with a state of its own could change later.
    states = (state for part in block.children() for state in (*part.parameters(), *part.buffers()))
    if next(states, None) is not None or getattr(block, "has_post_expert_norm", False):
        return None
    device = torch.device("cpu") if device.type == "meta" else device
    modes = {part: part.training for part in block.modules()}
    gates = []
    try:
        for is_training in (False, True):  # which differ under dropout
            for part in modes:
                part.training = is_training
            gates.append(matching_gate(activation, device))
    except RuntimeError:  # it depends on the width, so it is none of them
        return None
    finally:
        for part, mode in modes.items():
            part.training = mode
    gate = gates[0] if gates[0] == gates[1] else None
    return gate if gate is not None and (gate.activation != "relu2") == block.has_gate else None


class Settings(NamedTuple):
    """The attributes of a module that the activation may depend on, and those of its children."""

    values: dict[str, object]
    children: dict[str, "Settings"]

    def hold_for(self, module: Module) -> bool:
        """A part that has since been changed, or that has a hook, must be called."""
        if any(getattr(module, name, None) != value for name, value in self.values.items()):
            return False
        for name, own in self.children.items():
            part: Any = module._modules[name]
            if not is_bare(part) or len(part._modules) != len(own.children):
                return False
            if not own.hold_for(part):
                return False
        return True


def settings_of(block: Any) -> Settings:
    """A block's integers count only if its activation reads them, since sharding changes others."""
    code = getattr(block._apply_gate, "__code__", None)
    return _settings(block, code.co_names if code else ())


def _settings(module: Module, read: Container[str]) -> Settings:
    values = {
        name: value
        for name, value in vars(module).items()
        if name not in ("forward", "training")
        and not name.startswith("_")
        and (
            callable(value)
            or isinstance(value, float)
            or (name in read and isinstance(value, int | str | None))
        )
    }
    parts = dict(module.named_children())
    return Settings(
        values | parts, {name: _settings(part, vars(part)) for name, part in parts.items()}
    )
