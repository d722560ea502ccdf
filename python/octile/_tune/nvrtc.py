"""Compiles a program against the library's own headers with NVRTC, which only this file loads."""

import importlib
import importlib.util
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from octile._runtime import tuning
from octile._runtime.text import first_line

_MAJOR_VERSION = 13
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


def _missing(reason: str) -> RuntimeError:
    return RuntimeError(
        f"tune: specializing needs NVRTC {_MAJOR_VERSION} and CUDA's headers, but {reason}; with a "
        "torch that is built for CUDA 13, run `pip install 'cuda-toolkit[cccl,crt,cudart]==13.0.*'`"
        " or set CUDA_HOME to a toolkit"
    )


def _load_nvrtc() -> tuple[Any, int]:
    """The bindings, which come with torch's builds for CUDA, and the library's minor version."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise _missing(f"NVRTC could not be loaded ({first_line(error)})") from None
    if major != _MAJOR_VERSION:
        raise _missing(f"cuda.bindings loaded NVRTC {major}.{minor}")
    return nvrtc, minor


def _roots() -> Iterator[Path]:
    """Where a toolkit, or NVIDIA's wheels, may be."""
    yield from (Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name)))
    if wheels := importlib.util.find_spec("nvidia"):
        yield from (Path(folder) / "cu13" for folder in wheels.submodule_search_locations or ())
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path("/usr/local/cuda")


def _find_headers(minor_version: int) -> Path:
    """Those that were released with this NVRTC, if there is a choice."""
    folders = [root / "include" for root in _roots()]
    folders = [each for each in folders if all((each / name).is_file() for name in _NEEDED_HEADERS)]
    if not folders:
        raise _missing("the headers were not found")
    version = f"#define CUDA_VERSION {_MAJOR_VERSION}{minor_version:02}0".encode()
    return max(folders, key=lambda folder: version in (folder / "cuda.h").read_bytes())


class Compiler:
    """Threads may share one, and compile side by side."""

    def __init__(self) -> None:
        self._nvrtc, minor_version = _load_nvrtc()
        include = _find_headers(minor_version)
        options = (*_OPTIONS, f"-I{include}", f"-I{include / 'cccl'}")
        self._options = [os.fsencode(option) for option in options]
        headers = dict.fromkeys(_EMPTY_HEADERS, b"") | tuning.kernel_headers()
        self._header_names = [name.encode() for name in headers]
        self._header_texts = list(headers.values())

    def compile(self, source: str) -> bytes:
        """Returns a cubin. Like the build, it refuses spills and serialized wgmmas."""
        [program] = self._call(
            "CreateProgram", source.encode(), b"specialized.cu", len(self._header_names),
            self._header_texts, self._header_names,
        )  # fmt: skip
        try:
            [status] = self._nvrtc.nvrtcCompileProgram(program, len(self._options), self._options)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status != self._nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise CompileError(f"NVRTC failed with {status.name}:\n{log}")
            if remark := re.search(r"\bC75\d\d\b", log):
                raise CompileError(f"ptxas made remark {remark[0]}")
            if _NO_SPILLS not in log:
                raise CompileError("it spills registers")
            return self._output(program, "CUBIN")
        finally:
            self._call("DestroyProgram", program)

    def _call(self, name: str, *arguments: object) -> list[Any]:
        status, *results = getattr(self._nvrtc, f"nvrtc{name}")(*arguments)
        if status != self._nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"nvrtc{name} failed with {status.name}")
        return list(results)

    def _output(self, program: object, name: str) -> bytes:
        [size] = self._call(f"Get{name}Size", program)
        output = bytearray(size)
        self._call(f"Get{name}", program, output)
        return bytes(output)
