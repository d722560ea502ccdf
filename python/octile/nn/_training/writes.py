"""Notices writes to a tensor's memory, through any alias and without work on the device.

A version counter misses `.data`, flat buffers, collectives and most custom kernels. But they all
ask the storage for a writable address, and that ends its copy-on-write state.
"""

import weakref

import torch
from torch import Tensor, UntypedStorage


class WriteWatch:
    def __init__(self) -> None:
        self._periods: weakref.WeakKeyDictionary[UntypedStorage, object]
        self._periods = weakref.WeakKeyDictionary()

    def period(self, tensor: Tensor) -> object | None:
        """The same object until the storage may have been written, and then None."""
        is_untouched = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
        return self._periods.get(tensor.untyped_storage()) if is_untouched else None

    def watch(self, tensor: Tensor, period: object | None) -> object | None:
        """Continues a period after a read that looked like a write, or starts one.

        Returns None for memory that torch did not allocate, such as a mapped file's.
        """
        try:
            torch._lazy_clone(tensor)  # which is dropped at once, so a write never has to copy
        except RuntimeError:
            return None
        self._periods[tensor.untyped_storage()] = period = period or object()
        return period

    def stop(self) -> None:
        """Leaves every storage in its ordinary state."""
        for storage in list(self._periods):
            storage.data_ptr()
        self._periods.clear()
