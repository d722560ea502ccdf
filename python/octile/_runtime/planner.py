"""A look into the planner, and a way to overrule it, for tests and tuning. All per thread."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from octile._runtime.native import fields_of, library

ONE_SLOT, WHOLE_TILE, IN_STAGES, FOR_FEEDER = range(4)


class Kernel(NamedTuple):
    layout: str
    tile_rows: int
    tile_cols: int
    is_list: bool
    operands: str
    epilogue: str


class Plan(NamedTuple):
    """The fields of src/core/plan.h."""

    kernel: int
    cluster_rows: int
    cluster_cols: int
    k_splits: int
    clusters: int
    stages: int
    output_buffer: int
    band: int
    prefetch_blocks: int
    handover_blocks: int
    streaming_rows: int
    fetch_ahead: int

    def __str__(self) -> str:
        kernel = kernels()[self.kernel]
        text = f"{kernel.tile_rows}x{kernel.tile_cols} {kernel.layout}"
        if kernel.epilogue != "plain":
            text += f" {kernel.epilogue}"
        if self.cluster_rows * self.cluster_cols > 1:
            text += f", {self.cluster_rows}x{self.cluster_cols}"
        return f"{text}, K/{self.k_splits}" if self.k_splits > 1 else text


@functools.cache
def kernels() -> list[Kernel]:
    return [Kernel(**fields_of(record)) for record in library.kernels()]


def last_request() -> list[int]:
    """All that the planner knew about the latest product and its GPU."""
    return list(library.last_request())


def assume_request(request: list[int]) -> None:
    """Makes `candidates` answer as if that had been the latest product."""
    library.assume_request(request)


def last_plan() -> Plan:
    """The plan of the latest product."""
    return Plan(*library.last_plan())


def candidates() -> list[Plan]:
    """The plans among which the planner chose for the latest product, favourite first."""
    return [Plan(*fields) for fields in library.candidate_plans()]


def analyze(plan: Plan) -> tuple[float, list[float]]:
    """The cost model's rough time for the latest product, and the traits that correct it."""
    analysis = library.analyze_plan(plan)
    return analysis["rough_us"], list(analysis["traits"])


@contextlib.contextmanager
def forced(plan: Plan) -> Iterator[None]:
    """Makes products use `plan`, or raise if it is not legal. In `moe`, only the second does."""
    library.force_plan(plan)
    try:
        yield
    finally:
        library.force_plan(None)
