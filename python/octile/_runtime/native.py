"""Loads the compiled library. src/python/binding.cpp defines each function's arguments."""

import importlib
import importlib.resources
import os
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


def records(text: str) -> list[list[str]]:
    """Splits a description from the library into its records' fields."""
    return [line.split("\t")[:-1] for line in str(text).splitlines()]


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


def build_info() -> BuildInfo:
    [[version, cuda_version, kernels, watchdog]] = records(library.build_info())
    return BuildInfo(version, cuda_version, int(kernels), watchdog == "1")


def gpus() -> list[Gpu]:
    return [
        Gpu(name, f"{major}.{minor}", int(sms), supported == "1")
        for name, major, minor, sms, supported in records(library.gpus())
    ]
