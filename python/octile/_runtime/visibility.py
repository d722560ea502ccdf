"""Decides whether torch has to see a call.

Its dispatcher would double the host time of a small product. So a call goes straight to the library
when nothing could tell the difference, and through its torch op otherwise.
"""

from collections.abc import Iterable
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
        _tensors_data_ptrs_at_indices_equal,
    )
    from torch._C._dynamo.guards import TensorGuards
    from torch.autograd import forward_ad
    from torch.compiler import is_dynamo_compiling as is_compiling
    from torch.nn import Parameter
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext
else:

    def is_compiling():
        return False


__all__ = ["is_compiling"]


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


# The commonest cases of `is_plain` and `mark_written`, as source for an operation's entry, where
# they take half as long. Each takes the tensors' variables and their types in a torch schema.

NAMES_IN_SOURCE: dict[str, object] = {"is_compiling": is_compiling, "is_plain": is_plain}
if HAS_TORCH:
    NAMES_IN_SOURCE |= {
        "has_function_mode": _is_torch_function_mode_enabled,
        "dispatch_modes": _len_torch_dispatch_stack,
        "is_tracing": _is_tracing,
        "is_transformed": _are_functorch_transforms_active,
        "forward_ad": forward_ad,
        "is_grad_enabled": is_grad_enabled,
        "increment_version": _increment_version,
        "Parameter": Parameter,
    }


def source_testing_tensors(schemas: dict[str, str]) -> str:
    """Only the first is asked if it is a meta tensor. The library refuses a mix of devices."""
    fully = f"is_plain(({', '.join(schemas)},))"
    if not HAS_TORCH or any(schema.endswith("[]") for schema in schemas.values()):
        return fully
    tests: list[str] = []
    for tensor, schema in schemas.items():
        test = (
            f"(type({tensor}) is Tensor or type({tensor}) is Parameter) and not {tensor}.is_neg() "
            f"and not ({tensor}.requires_grad and is_grad_enabled())"
        )
        test += "" if tests else f" and not {tensor}.is_meta"
        tests.append(f"({tensor} is None or {test})" if schema.endswith("?") else test)
    return " and ".join(tests)


def source_testing_inputs(schemas: dict[str, str]) -> str:
    """The same, and that nothing is watching."""
    if not HAS_TORCH:
        return "False"
    return (
        f"(is_plain(({', '.join(schemas)},)) if has_function_mode() else "
        "not (dispatch_modes() or is_tracing() or is_transformed()) "
        f"and forward_ad._current_level < 0 and {source_testing_tensors(schemas)})"
    )


def source_marking_written(schemas: dict[str, str]) -> str:
    return "; ".join(
        f"{tensor} is None or increment_version({tensor if '[]' in schema else f'({tensor},)'})"
        for tensor, schema in schemas.items()
    )


def concerns_torch(tensors: Iterable[Any]) -> bool:
    """False if any is an array of another library, or no tensor at all."""
    return HAS_TORCH and all(each is None or isinstance(each, Tensor) for each in leaves(tensors))


def mark_written(outputs: Iterable[Any]) -> None:
    """Makes autograd refuse a backward pass that needs what these held before."""
    for output in outputs:
        if output is not None:
            _increment_version(output if type(output) is list else (output,))


class Snapshot:
    """All that the library takes from some plain tensors, other than their values."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors: list[Any] = tensors
        self._positions = list(range(len(tensors)))
        with DisableTorchFunction():
            self._addresses: list[Any] = [tensor.data_ptr() for tensor in tensors]
            self._layouts = self._read_layouts()
            self._guard()

    def is_current(self) -> bool:
        """Whether the tensors are still plain, and in the same memory and layout."""
        if not is_plain(()):
            return False
        # torch.compile's guards compare all tensors in one call, but also fail for harmless
        # reasons, such as inference mode.
        if not self._guards.check(*self._tensors):
            with DisableTorchFunction():
                if not is_plain(self._tensors, True) or self._read_layouts() != self._layouts:
                    return False
                self._guard()
        if self._needs_gradient and is_grad_enabled():
            return False
        return _tensors_data_ptrs_at_indices_equal(self._tensors, self._addresses, self._positions)

    def _read_layouts(self) -> list[object]:
        return [(each.size(), each.stride(), each.dtype, each.device) for each in self._tensors]

    def _guard(self) -> None:
        tensors = self._tensors
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._needs_gradient = any(tensor.requires_grad for tensor in tensors)
