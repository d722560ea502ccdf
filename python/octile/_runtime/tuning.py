"""The tuning tables, which the library reads and writes. See src/host/tuning.h."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy

from octile._runtime.native import library, records, tvm_ffi


class Table(NamedTuple):
    path: Path | None
    plans: int
    specialized: int
    fault: str

    def contents(self) -> str:
        plans = f"{self.plans} plan{'' if self.plans == 1 else 's'}"
        return f"{plans} ({self.specialized} specialized)" if self.specialized else plans

    def __str__(self) -> str:
        if self.path is None:
            return "no table, since OCTILE_TUNING_DIR names no folder"
        if self.fault:
            return f"no table, since {self.fault}"
        if not self.plans:
            return f"no table in {self.path.parent}"
        return f"{self.contents()} in {self.path}"


def table(gpu: int | None) -> Table:
    """What is stored for a GPU, or for the CPU."""
    [[path, plans, specialized, fault]] = records(library.tuning_table(-1 if gpu is None else gpu))
    return Table(Path(path) if path else None, int(plans), int(specialized), fault)


def _as_tensor(cubin: bytes) -> object:
    return tvm_ffi.from_dlpack(numpy.frombuffer(bytearray(cubin), numpy.uint8))


def save_last_plan(cubin: bytes | None = None) -> None:
    """Makes the plan of this thread's latest product the tuned one for calls like it."""
    library.save_last_plan(cubin and _as_tensor(cubin))


def last_program() -> str:
    """The source of a kernel that is specialized for this thread's latest product."""
    return str(library.last_program())


def last_was_specialized() -> bool:
    return bool(library.last_was_specialized())


@contextlib.contextmanager
def forced_kernel(cubin: bytes) -> Iterator[None]:
    """Makes forced plans launch `cubin`, which must come from the latest product's program."""
    library.force_kernel(_as_tensor(cubin))
    try:
        yield
    finally:
        library.force_kernel(None)


@contextlib.contextmanager
def in_use(enabled: bool) -> Iterator[None]:
    """Turns the tables on or off for all threads, and has them read afresh."""
    previous = library.use_tuning(enabled)
    try:
        yield
    finally:
        library.use_tuning(previous)
