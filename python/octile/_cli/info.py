"""Report the build, the devices, the tuning tables and the serving engines."""

import argparse
import importlib.metadata

import torch

from octile._runtime import tuning
from octile._runtime.native import build_info, gpus
from octile_plugins.status import describe_engines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _print_other_tables(shown: list[tuning.Table], this_build: str) -> None:
    devices, paths = {table.device for table in shown}, {table.path for table in shown}
    others = [table for table in tuning.all_tables() if table.path not in paths]
    if others:
        print("Other tables in the folder:")
    for table in others:
        maker = "this build" if table.build == this_build else "another build"
        origin = "" if table.fault else f", which was made by {maker} on {table.device}"
        print(f"  {table}{origin}")
    if any(table.device in devices and table.build != this_build for table in others):
        print("`octile tune --again` tunes their shapes for this build.")


def run(arguments: argparse.Namespace) -> None:
    build = build_info()
    watchdog = ", barrier watchdog on" if build.watchdog else ""
    print(f"Octile {build.version}")
    print(f"Build: CUDA {build.cuda_version}, {build.gemm_kernels} GEMM kernels, sm_90a{watchdog}")
    print(
        f"Using: torch {torch.__version__}, tvm-ffi", importlib.metadata.version("apache-tvm-ffi")
    )
    found, shown = gpus(), []
    for index, gpu in enumerate(found):
        verdict = "supported" if gpu.supported else "not supported (Octile needs 9.0)"
        print(f"cuda:{index}: {gpu.name}, compute {gpu.capability}, {gpu.sms} SMs, {verdict}")
        if gpu.supported:
            shown.append(tuning.table(index))
            print(f"Tuning for cuda:{index}: {shown[-1]}")
    if not found:
        print("No GPU was found. CPU tensors run on the CPU back end.")
    on_cpu = tuning.table(None)
    if on_cpu.plans or not shown:
        shown.append(on_cpu)
        print(f"Tuning for the CPU: {on_cpu}")
    _print_other_tables(shown, on_cpu.build)
    print(*describe_engines(), sep="\n")
