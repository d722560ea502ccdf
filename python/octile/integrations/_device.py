"""Whether Octile can run where an engine has put its worker."""

import functools

import torch

from octile._runtime.native import build_info, gpus

_gpus = functools.cache(gpus)


def device_refusal() -> str | None:
    """Asks the library, since torch may work with a driver that is too old for it."""
    if not (found := _gpus()):
        return f"no GPU with a driver for CUDA {build_info().cuda_version}"
    gpu = found[torch.cuda.current_device()]
    return None if gpu.supported else f"{gpu.name} is not a Hopper"
