"""Loads the compiled library. src/ffi defines each function's arguments."""

import importlib
import importlib.resources
import os
from collections.abc import Mapping
from typing import Any, NamedTuple


def _import_tvm_ffi() -> Any:
    # Importing tvm_ffi asks torch whether there is a GPU. Unless torch is told to ask NVML, that
    # starts CUDA, and a process forked afterwards cannot use it.
    switch = "PYTORCH_NVML_BASED_CUDA_CHECK"
    was_set = switch in os.environ
    os.environ.setdefault(switch, "1")
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        if not was_set:
            del os.environ[switch]


tvm_ffi = _import_tvm_ffi()
library = tvm_ffi.load_module(str(importlib.resources.files("octile") / "liboctile_python.so"))


def fields_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record from the library, with Python's own strings in place of tvm-ffi's subclass."""
    return {
        str(name): str(value) if isinstance(value, str) else value for name, value in record.items()
    }


class BuildInfo(NamedTuple):
    version: str
    cuda_version: str
    gemm_kernels: int
    watchdog: bool


class Gpu(NamedTuple):
    name: str
    capability: str
    sms: int
    supported: bool


class Limits(NamedTuple):
    """As in include/octile/tensor.h and moe.h."""

    max_rank: int
    max_extent: int
    max_groups: int
    max_top_k: int


def build_info() -> BuildInfo:
    return BuildInfo(**fields_of(library.build_info()))


def gpus() -> list[Gpu]:
    return [Gpu(**fields_of(record)) for record in library.gpus()]


def limits() -> Limits:
    return Limits(**fields_of(library.limits()))


def most_tiles(rows: int, columns: int) -> int:
    """How many tiles an output could need. A call may have `max_extent` of them."""
    return int(library.most_tiles(rows, columns))
