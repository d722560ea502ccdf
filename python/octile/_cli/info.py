"""Report the build and the devices."""

import argparse
import importlib.metadata

import torch

from octile._runtime.native import build_info, gpus
from octile._runtime.tuning import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> None:
    build = build_info()
    watchdog = ", barrier watchdog on" if build.watchdog else ""
    print(f"Octile {build.version}")
    print(f"Build: CUDA {build.cuda_version}, {build.gemm_kernels} GEMM kernels, sm_90a{watchdog}")
    print(
        f"Using: torch {torch.__version__}, tvm-ffi", importlib.metadata.version("apache-tvm-ffi")
    )
    found = gpus()
    for index, gpu in enumerate(found):
        verdict = "supported" if gpu.supported else "not supported (Octile needs 9.0)"
        print(f"cuda:{index}: {gpu.name}, compute {gpu.capability}, {gpu.sms} SMs, {verdict}")
        if gpu.supported:
            print(f"Tuning for cuda:{index}: {table(index)}")
    if not found:
        print("No GPU was found. CPU tensors run on the CPU back end.")
    on_cpu = table(None)
    if on_cpu.plans or on_cpu.fault or not any(gpu.supported for gpu in found):
        print(f"Tuning for the CPU: {on_cpu}")
