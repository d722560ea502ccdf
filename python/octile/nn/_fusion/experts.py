"""Finds an expert block's activation, by running it on stand-ins."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile import Gate
from octile.nn._activation import matching_gate
from octile.nn._fusion.trial import Reliance, Trial, run


class ExpertsActivation(NamedTuple):
    gate: Gate
    method: object
    """The class's `_apply_gate`."""
    reliance: Reliance

    def holds_for(self, block: Any) -> bool:
        is_same = "_apply_gate" not in block.__dict__ and type(block)._apply_gate is self.method
        return is_same and self.reliance.holds_for(block)


def find_activation(block: Any, width: int) -> ExpertsActivation | None:
    """None unless `octile.moe` has it."""
    if getattr(block, "has_post_expert_norm", False):
        return None
    trial, method = Trial(block), getattr(type(block), "_apply_gate", None)

    def activation(gate: Tensor, up: Tensor) -> Any:
        if not block.has_gate:
            return trial.read("act_fn")(gate.clone())
        axis = -2 if getattr(block, "is_concatenated", True) else -1
        return run(method, trial.read, torch.stack([gate, up], axis).flatten(-2))

    gate = matching_gate(activation, width)
    if gate is None or (gate.activation != "relu2") != block.has_gate:
        return None
    return ExpertsActivation(gate, method, trial.reliance())
