"""The tuning tables, which the library reads and writes. See src/host/tuning.h."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from octile._native import library, records


class Table(NamedTuple):
    path: Path | None
    plans: int
    fault: str

    def contents(self) -> str:
        return f"{self.plans} plan{'' if self.plans == 1 else 's'}"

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
    [[path, plans, fault]] = records(library.tuning_table(-1 if gpu is None else gpu))
    return Table(Path(path) if path else None, int(plans), fault)


def save_last_plan() -> None:
    """Makes the plan of this thread's latest product the tuned one for calls like it."""
    library.save_last_plan()


@contextlib.contextmanager
def in_use(enabled: bool) -> Iterator[None]:
    """Turns the tables on or off for all threads, and has them read afresh."""
    previous = library.use_tuning(enabled)
    try:
        yield
    finally:
        library.use_tuning(previous)
