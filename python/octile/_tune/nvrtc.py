"""Compiles a program against the library's own headers with NVRTC, which only this file loads."""

import ctypes
import importlib.util
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from octile._runtime.native import library

_LIBRARY = "libnvrtc.so.13"
_NEEDED_HEADERS = ("cuda.h", "cuda_fp8.h", "crt/host_defines.h", "cccl/cuda/ptx")
# src/kernels/specialized.cuh supplies what the kernel needs of these.
_EMPTY_HEADERS = ("array", "cmath", "cstdint", "cstring", "utility", "stdint.h", "stdlib.h")
_OPTIONS = (
    "--gpu-architecture=sm_90a",
    "--std=c++20",
    "--fmad=false",  # as in CMakeLists.txt, for the same bits
    "--device-as-default-execution-space",
    "--ptxas-options=--verbose",
    "--no-cache",  # a cached result comes without ptxas's remarks
)
_NO_SPILLS = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


class CompileError(RuntimeError):
    pass


def _roots() -> Iterator[Path]:
    """Where a toolkit, or NVIDIA's wheels, may be."""
    yield from (Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name)))
    if wheels := importlib.util.find_spec("nvidia"):
        yield from (Path(folder) / "cu13" for folder in wheels.submodule_search_locations or ())
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path("/usr/local/cuda")


def _find() -> tuple[Path, Path]:
    """The library and the headers, from one place so that their versions agree."""
    for root in _roots():
        if all((root / "include" / header).is_file() for header in _NEEDED_HEADERS):
            for path in root.glob(f"lib*/{_LIBRARY}"):
                return path, root / "include"
    raise RuntimeError(
        "tune: specializing needs NVRTC 13 and CUDA's headers, which were not found; set CUDA_HOME "
        "to a CUDA 13 toolkit, or run `pip install 'cuda-toolkit[cccl,crt,cudart,nvrtc]==13.0.*'`"
    )


def _strings(texts: Iterable[str]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [os.fsencode(text) for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


class Compiler:
    """Threads may share one, and compile side by side."""

    def __init__(self) -> None:
        path, include = _find()
        # NVRTC opens this by name, which fails in a folder that the loader does not search.
        self._builtins = [
            ctypes.CDLL(str(file)) for file in path.parent.glob("libnvrtc-builtins.so.13.*")
        ]
        self._nvrtc = ctypes.CDLL(str(path))
        self._options = (*_OPTIONS, f"-I{include}", f"-I{include / 'cccl'}")
        parts = str(library.kernel_headers()).split("\f")[:-1]
        self._headers = dict.fromkeys(_EMPTY_HEADERS, "")
        self._headers.update(zip(parts[::2], parts[1::2], strict=True))

    def compile(self, source: str) -> bytes:
        """Returns a cubin. Like the build, it refuses spills and serialized wgmmas."""
        program, headers = ctypes.c_void_p(), self._headers
        self._call(
            "CreateProgram", ctypes.byref(program), source.encode(), b"specialized.cu",
            len(headers), _strings(headers.values()), _strings(headers),
        )  # fmt: skip
        try:
            options = _strings(self._options)
            failed = self._nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise CompileError(f"NVRTC failed with status {failed}:\n{log}")
            if remark := re.search(r"\bC75\d\d\b", log):
                raise CompileError(f"ptxas made remark {remark[0]}")
            if _NO_SPILLS not in log:
                raise CompileError("it spills registers")
            return self._output(program, "CUBIN")
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._nvrtc, f"nvrtc{name}")(*arguments):
            raise CompileError(f"nvrtc{name} failed with status {status}")

    def _output(self, program: ctypes.c_void_p, name: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{name}Size", program, ctypes.byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"Get{name}", program, output)
        return output.raw
