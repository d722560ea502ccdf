"""Refuses to record a backward pass, whose FP8 operands are outside autograd's graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from octile._runtime.visibility import is_compiling

_Gradients = TypeVar("_Gradients")


def first_order(backward: Callable[..., _Gradients]) -> Callable[..., _Gradients]:
    """Unlike `once_differentiable`, which lets a gradient penalty or a Hessian come out as zero."""

    @functools.wraps(backward)
    def checked(*arguments: Any) -> _Gradients:
        if torch.is_grad_enabled() and not is_compiling():
            raise RuntimeError(
                "Octile's layers have no second derivative; drop create_graph=True, or leave the "
                "layers that need one unconverted"
            )
        return backward(*arguments)

    return checked
