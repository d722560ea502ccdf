"""Decides whether torch has to see a call.

Its dispatcher would double the host time of a small product. So a call goes straight to the library
when nothing could tell the difference, and through its torch op otherwise.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from octile._frameworks import HAS_TORCH, Tensor
from octile._runtime.arrays import leaves

if TYPE_CHECKING or HAS_TORCH:
    from torch import is_grad_enabled
    from torch._C import (
        DisableTorchFunction,
        _are_functorch_transforms_active,
        _increment_version,
        _is_torch_function_mode_enabled,
        _is_tracing,
        _len_torch_dispatch_stack,
    )
    from torch.autograd import forward_ad
    from torch.compiler import is_dynamo_compiling as is_compiling
    from torch.nn import Parameter
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext
else:

    def is_compiling():
        return False


__all__ = ["concerns_torch", "is_compiling", "is_plain", "mark_written", "memory_of"]

_dtype_of = operator.attrgetter("dtype")


def is_plain(tensors: Iterable[Any], ignore_gradients: bool = False) -> bool:
    """Whether all are ordinary torch tensors, None or lists of these, and nothing is watching."""
    if not HAS_TORCH:
        return False
    if _is_torch_function_mode_enabled():
        # A default device changes nothing here.
        if any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()):
            return False
        with DisableTorchFunction():
            return is_plain(tensors, ignore_gradients)
    if (
        _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return False
    records_gradients = is_grad_enabled() and not ignore_gradients
    for tensor in tensors:
        if tensor is None:
            continue
        kind = type(tensor)
        if kind is Tensor or kind is Parameter:
            if tensor.is_neg() or tensor.is_meta or (records_gradients and tensor.requires_grad):
                return False
        elif kind is not list or not is_plain(tensor):
            return False
    return True


def concerns_torch(tensors: Iterable[Any]) -> bool:
    """False if any is an array of another library, or no tensor at all."""
    return HAS_TORCH and all(each is None or isinstance(each, Tensor) for each in leaves(tensors))


def mark_written(outputs: Iterable[Any]) -> None:
    """Makes autograd refuse a backward pass that needs what these held before."""
    for output in outputs:
        if output is not None:
            _increment_version(output if type(output) is list else (output,))


def memory_of(tensors: Sequence[Tensor]) -> list[object]:
    """All that the library takes from plain tensors, other than their values."""
    with DisableTorchFunction():
        facts = (Tensor.data_ptr, Tensor.size, Tensor.stride, _dtype_of)
        return [list(map(fact, tensors)) for fact in facts]
