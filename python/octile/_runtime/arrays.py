"""Hands CuPy and NumPy arrays to the library through DLPack, without copying them."""

import contextlib
import ctypes
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from octile._frameworks import array_module
from octile._runtime.native import tvm_ffi

_DLPACK_BFLOAT = 4
_DLPACK_FLOAT8_E4M3 = 10
_DLPACK_FLOAT8_E8M0 = 14
# Types that travel as unsigned integers, and what they are. All but uint8 come from ml_dtypes.
_DLPACK_CODES = {
    "uint8": _DLPACK_FLOAT8_E4M3,
    "float8_e4m3fn": _DLPACK_FLOAT8_E4M3,
    "float8_e8m0fnu": _DLPACK_FLOAT8_E8M0,
    "bfloat16": _DLPACK_BFLOAT,
}
_NO_SYNCHRONIZATION = -1


class _DLTensorStart(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype_code", ctypes.c_uint8),
    )


_open_capsule = ctypes.PYFUNCTYPE(
    ctypes.POINTER(_DLTensorStart), ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))


def is_read_only(value: object) -> bool:
    return not getattr(getattr(value, "flags", None), "writeable", True)


def _writable_alias(array: Any) -> Any:
    """NumPy will not export a read-only array, lest it be written. An input never is."""
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    owner = types.SimpleNamespace(__array_interface__=interface, array=array)
    return array_module(array).asarray(owner)  # type: ignore[union-attr]


def _export(value: Any) -> Any:
    if isinstance(value, list):
        return [_export(item) for item in value]
    module = array_module(value)
    if module is None:
        return value
    code = _DLPACK_CODES.get(value.dtype.type.__name__)
    if code is not None:
        value = value.view(f"u{value.itemsize}")
    if not value.dtype.isnative:
        raise ValueError(f"an array has dtype {value.dtype.str}; convert it to native byte order")
    if is_read_only(value):
        value = _writable_alias(value)
    # The work goes to CuPy's own stream, so there is nothing to wait for.
    capsule = value.__dlpack__(stream=_NO_SYNCHRONIZATION if module.__name__ == "cupy" else None)
    if code is not None:
        # The description belongs to the capsule, so the array keeps its type.
        _open_capsule(capsule, b"dltensor").contents.dtype_code = code
    return tvm_ffi.from_dlpack(capsule)


def _current_stream(array: Any) -> Any:
    module = array_module(array)
    if module is None or module.__name__ != "cupy":
        return contextlib.nullcontext()
    index = array.device.id
    stream = module.cuda.get_current_stream(index)
    return tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", index), stream.ptr)


def leaves(values: Iterable[Any]) -> Iterator[Any]:
    """Each of `values`, or its items if it is a list."""
    for value in values:
        yield from value if isinstance(value, list) else (value,)


def _first_array(values: Iterable[Any]) -> Any:
    return next((value for value in leaves(values) if array_module(value) is not None), None)


class ArraySnapshot:
    """Where some arrays are, which `resize` can change."""

    def __init__(self, arrays: list[Any]) -> None:
        self._arrays = arrays
        self._places = self._read_places()

    def is_current(self) -> bool:
        return self._read_places() == self._places

    def _read_places(self) -> list[object]:
        return [
            (_address(each), each.shape, each.strides, each.dtype, is_read_only(each))
            for each in self._arrays
        ]


def _address(array: Any) -> int:
    return int(array.ctypes.data if hasattr(array, "ctypes") else array.data.ptr)


def call_with_arrays(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls the library on the current stream of the arrays' device."""
    with _current_stream(_first_array(arguments)):
        return function(*map(_export, arguments))
