"""Adds a weight's gradient straight into `weight.main_grad`, by Megatron's convention.

Such a trainer has a hook that adds `weight.grad` to `main_grad`, unless the weight's flag
`grad_added_to_main_grad` is set. So an ordinary gradient is right too, and is the fallback.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from octile._runtime.visibility import is_plain
from octile.nn._training.operands import products
from octile.nn._weights.format import Format

_FLAG = "grad_added_to_main_grad"


class _FlagHook:
    """Sees the sum over all uses of a weight, and sets the flag only if nothing is left to add."""

    __torch_unserializable__ = True  # or saving the weight would warn that its hook is dropped

    def __init__(self, weight: Tensor) -> None:
        self.weight: Any = weakref.ref(weight)
        self.zero: Tensor | None = None

    def __call__(self, grad: Tensor | None) -> None:
        weight, zero, self.zero = self.weight(), self.zero, None
        is_zero = zero is not None and grad is not None and grad.data_ptr() == zero.data_ptr()
        if hasattr(weight, _FLAG):
            setattr(weight, _FLAG, is_zero and weight.grad is None)


class MainGrad(NamedTuple):
    """Where one product's weight gradient goes."""

    hook: _FlagHook
    format: Format
    product: int

    def target(self) -> Tensor | None:
        """Asked in the backward pass. None if something needs the gradient itself."""
        weight = self.hook.weight()
        total = getattr(weight, "main_grad", None)
        if total is None or total.dtype != torch.float32 or not is_plain((total,)):
            return None
        # The second is false under `autograd.grad`, and under `backward` with `inputs`.
        if len(weight._backward_hooks) > 1 or not torch.autograd._is_checkpoint_valid():
            return None
        return products(self.format.arrange(total), self.format)[self.product]

    def placeholder(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        """Zeros for autograd, since the trainer's hook expects a gradient."""
        self.hook.zero = target.new_zeros((), dtype=dtype)
        return self.hook.zero.expand(target.shape)


def main_grads(weight: Any, format: Format) -> list[MainGrad] | None:
    """For up to two products, or None if the weight gets an ordinary gradient."""
    # No view of an interleaved weight has the products' order.
    if type(weight) is not Parameter or not weight.requires_grad or format.interleaved:
        return None
    if (total := getattr(weight, "main_grad", None)) is None:
        return None
    if not hasattr(weight, _FLAG):
        raise RuntimeError(
            f"Recipe(main_grad=True): a weight has main_grad but no {_FLAG}; set that to False, "
            "and after each backward pass add weight.grad to main_grad unless it is True"
        )
    if (total.shape, total.device) != (weight.shape, weight.device):
        raise ValueError(
            f"Recipe(main_grad=True): main_grad is {list(total.shape)} on {total.device}; "
            f"it must be like its weight, {list(weight.shape)} on {weight.device}"
        )
    hooks = (weight._backward_hooks or {}).values()
    if (hook := next((each for each in hooks if isinstance(each, _FlagHook)), None)) is None:
        weight.register_hook(hook := _FlagHook(weight))
    return [MainGrad(hook, format, product) for product in range(2)]
