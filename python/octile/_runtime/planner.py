"""A look into the planner, and a way to overrule it, for tests and tuning. All per thread."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from octile._runtime.native import fields_of, library

UNIFORM, OFFSETS, COUNTS, RUNS, K_OFFSETS, LIST = range(6)
ONE_SLOT, WHOLE_TILE, IN_STAGES, FOR_FEEDER = range(4)


class Request(NamedTuple):
    """What the planner is told of a product: `PlanRequest` in src/gemm/plan/request.h."""

    grouping: int
    groups: int
    rows: int
    cols: int
    k_blocks: int
    operands: int
    output_bytes: int
    weight_scales: int
    batch_invariant: int
    num_sms: int
    epilogue: int
    has_few_rows: int
    row_alignment: int


class Hardware(NamedTuple):
    """What it is told of the GPU, as in src/runtime/hardware.h."""

    sms: int
    clusters: Sequence[int]
    memory_gb_per_s: int


class Kernel(NamedTuple):
    layout: str
    tile_rows: int
    tile_cols: int
    is_list: bool
    can_gather: bool
    operands: str
    epilogue: str


class Plan(NamedTuple):
    """The fields of src/gemm/core/plan.h."""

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
        return str(library.name_plan(self))


@functools.cache
def kernels() -> list[Kernel]:
    return [Kernel(**fields_of(record)) for record in library.kernels()]


def last_request() -> tuple[Request, Hardware]:
    """All that the planner knew about the latest product and its GPU."""
    fields, count = library.last_request(), len(Request._fields)
    sms, *clusters, memory_gb_per_s = fields[count:]
    return Request(*fields[:count]), Hardware(sms, clusters, memory_gb_per_s)


def assume_request(request: Request, hardware: Hardware) -> None:
    """Makes the functions below answer as if that had been the latest product."""
    library.assume_request([*request, hardware.sms, *hardware.clusters, hardware.memory_gb_per_s])


def last_plan() -> Plan:
    """The plan of the latest product."""
    return Plan(*library.last_plan())


def candidates() -> list[Plan]:
    """The plans among which the planner chose for the latest product, favourite first."""
    return [Plan(*fields) for fields in library.candidate_plans()]


def rough_us(plan: Plan) -> float:
    """The cost model's time for the latest product, before the network corrects it."""
    return float(library.rough_us(plan))


def features(plan: Plan) -> dict[str, float]:
    """The network's inputs for the latest product, in their order."""
    items = list(library.features(plan))
    return dict(zip(map(str, items[::2]), items[1::2], strict=True))


@contextlib.contextmanager
def forced(plan: Plan) -> Iterator[None]:
    """Makes products use `plan`, or raise if it is not legal. In `moe`, only the second does."""
    library.force_plan(plan)
    try:
        yield
    finally:
        library.force_plan(None)
