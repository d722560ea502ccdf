"""Where there is no GPU, answers an engine's questions about one as an H100 would.

Nothing of the engines is replaced but their view of the device. Tensors stay on the CPU, so
Octile's calls run on its CPU back end, and an engine's own CUDA kernels cannot run.
"""

import ctypes
import importlib.machinery
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from octile._runtime.native import Gpu
from octile.integrations import _device

IS_NEEDED = not torch.cuda.is_available()
DEVICE = "cpu" if IS_NEEDED else "cuda"

H100 = SimpleNamespace(
    name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30
)
NO_DEVICE = 100
DRIVER_CALLS = ["cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled"]


def load_driver():
    """The engines' libraries link to the driver, though they call it only to launch a kernel."""
    source = "".join(f'extern "C" int {name}() {{ return {NO_DEVICE}; }}' for name in DRIVER_CALLS)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["g++", "-shared", "-xc++", "-", "-o", library, f"-Wl,-soname,{library.name}"]
        subprocess.run(command, input=source.encode(), check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def answer_queries():
    torch.cuda.get_device_capability = lambda device=None: (H100.major, H100.minor)
    torch.cuda.get_device_name = lambda device=None: H100.name
    torch.cuda.get_device_properties = lambda device=None: H100
    torch.cuda.current_device = lambda: 0
    _device._gpus = lambda: [Gpu(H100.name, "9.0", H100.multi_processor_count, supported=True)]


def install_for_vllm():
    if not IS_NEEDED:
        return
    load_driver()
    answer_queries()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then does not ask Triton for its driver
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    import vllm.platforms

    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    type(vllm.platforms.current_platform).dispatch_key = "CPU"  # of the ops it defines in Python


class _GpuLibrary(ModuleType):
    """Any name can be imported from it, and none can be called."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _GpuLibrary(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} needs a GPU")


class _GpuLibraries:
    def __init__(self, *packages):
        self._packages = packages

    def find_spec(self, name, path=None, target=None):
        is_ours = name.partition(".")[0] in self._packages
        return importlib.machinery.ModuleSpec(name, self) if is_ours else None

    def create_module(self, spec):
        return _GpuLibrary(spec.name)

    def exec_module(self, module):
        pass


def install_for_sglang():
    # Last, so that the real ones are used where they are installed.
    sys.meta_path.append(_GpuLibraries("sgl_kernel"))
    if not IS_NEEDED:
        return
    answer_queries()
    import torch._dynamo  # which would take the GPU for real

    torch.cuda.is_available = lambda: True
