"""The tuning tables, which the library reads and writes. See src/host/tuning_folder.h."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from octile._runtime.native import library
from octile._runtime.text import counted, printable

UNIFORM, OFFSETS, COUNTS, RUNS, K_OFFSETS, LIST = range(6)


class Request(NamedTuple):
    """The call that an entry was measured on: `request_fields` of src/host/fields.h."""

    grouping: int
    groups: int
    rows: int
    cols: int
    k_blocks: int
    operands: int
    output_bytes: int
    per_row_weight_scales: int
    batch_invariant: int
    num_sms: int
    epilogue: int
    has_few_rows: int
    row_alignment: int


class Entry(NamedTuple):
    request: Request
    is_specialized: bool


class Table(NamedTuple):
    path: Path | None
    build: str
    device: str
    entries: list[Entry]
    fault: str  # why the file cannot be read, written to follow its name

    @property
    def plans(self) -> int:
        return len(self.entries)

    def contents(self) -> str:
        plans = counted(self.plans, "plan")
        specialized = sum(entry.is_specialized for entry in self.entries)
        return f"{plans} ({specialized} specialized)" if specialized else plans

    def __str__(self) -> str:
        if self.path is None:
            return "no table, since OCTILE_TUNING_DIR names no folder"
        if self.fault:
            return f"{printable(self.path)} {self.fault}"
        if not self.entries:
            return f"no table for this build in {printable(self.path.parent)}"
        return f"{self.contents()} in {printable(self.path)}"


def _table(record: Mapping[str, Any]) -> Table:
    path = os.fsdecode(record["path"])
    entries = [
        Entry(Request(*entry["request"]), entry["is_specialized"]) for entry in record["entries"]
    ]
    build, device, fault = (str(record[name]) for name in ("build", "device", "fault"))
    return Table(Path(path) if path else None, build, device, entries, fault)


def table(gpu: int | None) -> Table:
    """What this build uses on a GPU, or on the CPU."""
    return _table(library.tuning_table(-1 if gpu is None else gpu))


def all_tables() -> list[Table]:
    """Those of every device and build, oldest first, and also those that cannot be read."""
    return [_table(record) for record in library.all_tuning_tables()]


def save_last_plan(cubin: bytes = b"") -> None:
    """Makes the plan of this thread's latest product the tuned one for calls like it."""
    library.save_last_plan(cubin)


def kernel_headers() -> dict[str, bytes]:
    """What a specialized kernel's program may include, by name."""
    return {str(name): bytes(text) for name, text in library.kernel_headers().items()}


def last_program() -> str:
    """The source of a kernel that is specialized for this thread's latest product."""
    return str(library.last_program())


def last_was_specialized() -> bool:
    return bool(library.last_was_specialized())


@contextlib.contextmanager
def forced_kernel(cubin: bytes) -> Iterator[None]:
    """Makes forced plans launch `cubin`, which must come from the latest product's program."""
    library.force_kernel(cubin)
    try:
        yield
    finally:
        library.force_kernel(b"")


@contextlib.contextmanager
def in_use(enabled: bool) -> Iterator[None]:
    """Turns the tables on or off for all threads, and has them read afresh."""
    previous = library.use_tuning(enabled)
    try:
        yield
    finally:
        library.use_tuning(previous)
