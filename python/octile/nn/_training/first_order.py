"""Refuses to record a backward pass, whose FP8 operands are outside autograd's graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from octile._runtime.visibility import is_compiling

_Gradients = TypeVar("_Gradients")


def _refuse_recording(gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "Octile's layers have no second derivative; drop create_graph=True, or leave the "
            "layers that need one unconverted"
        )


# An op, so that compiled code checks too. Its argument keeps it in the backward graph.
_library = torch.library.Library("octile", "FRAGMENT")
_library.define("refuse_recording(Tensor gradient) -> ()", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("refuse_recording", _refuse_recording, "CompositeExplicitAutograd")
torch.library.register_fake("octile::refuse_recording", lambda gradient: None, lib=_library)
_refuse_recording_op = has_side_effect(torch.ops.octile.refuse_recording.default)


def first_order(backward: Callable[..., _Gradients]) -> Callable[..., _Gradients]:
    """Unlike `once_differentiable`, which lets a gradient penalty or a Hessian come out as zero."""

    @functools.wraps(backward)
    def checked(ctx: Any, gradient: Tensor, *others: Any) -> _Gradients:
        if is_compiling():
            _refuse_recording_op(gradient)
        else:
            _refuse_recording(gradient)
            if gradient._is_zerotensor():  # as `sgn` gives: it has no memory for a kernel to read
                gradient = gradient.clone()
        return backward(ctx, gradient, *others)

    return checked
