"""Works out, from the tables in the tuning folder, what was tuned and with which options.

An entry holds the request that a workload made of the planner, and not the workload's shape. So
this undoes `product_request` in src/host/gemm.cpp, and `list_request` in gemm_list.cpp.
"""

import bisect
import sys
from collections.abc import Callable

from octile._measure.shape import Shape
from octile._measure.workloads import group_sizes
from octile._operands import BLOCK, ceil_div
from octile._runtime import tuning
from octile._runtime.native import limits
from octile._runtime.tuning import Request
from octile._tune.tuner import Job

_FEW_ROWS = 64  # PlanRequest::kFewRows
_ACCUMULATED_FP32_BYTES = 8


def _solve(measure: Callable[[int], int], wanted: int, most: int) -> int:
    """The middle one of the sizes up to `most` with that measure, which grows with the size."""
    sizes = range(1, max(1, most) + 1)
    first = bisect.bisect_left(sizes, wanted, key=measure)
    end = bisect.bisect_right(sizes, wanted, first, key=measure)
    return 1 + max(first, (first + end - 1) // 2)


def _rows_by_indices(groups: int, mean: int) -> int:
    padded = sum(ceil_div(size, BLOCK) * BLOCK for size in group_sizes(groups, mean))
    return ceil_div(padded, groups) - BLOCK // 2


def _mean_by_offsets(request: Request) -> int:
    def measure(mean: int) -> int:
        total = sum(group_sizes(request.groups, mean))
        return ceil_div(total, request.groups) + (total > _FEW_ROWS)

    return _solve(measure, request.rows + (not request.has_few_rows), 2 * request.rows)


def _mean_k(request: Request) -> int:
    def k_blocks(mean: int) -> int:
        capacity = sum(size + BLOCK - 1 for size in group_sizes(request.groups, mean))
        return ceil_div(capacity // BLOCK, request.groups)

    return _solve(k_blocks, request.k_blocks, 2 * BLOCK * request.k_blocks)


def _shape(request: Request) -> Shape:
    grouping, groups, m, n = request[:4]
    # The longest K that has as many blocks, and rows with the same alignment.
    k = request.k_blocks * BLOCK - request.row_alignment % BLOCK
    most_groups = limits().max_extent if grouping == tuning.UNIFORM else 2 * limits().max_groups
    if min(groups, m, n, k) < 1 or groups > most_groups:
        raise ValueError("its sizes are out of range")
    match grouping:
        case tuning.UNIFORM if request.output_bytes == _ACCUMULATED_FP32_BYTES:
            return Shape("wgrad", 1, m, n, k)
        case tuning.UNIFORM:
            return Shape("dense" if groups == 1 else "batched", groups, m, n, k)
        case tuning.COUNTS:
            return Shape("masked", groups, m, n, k)
        case tuning.OFFSETS:
            op = "gated" if request.epilogue else "contiguous"
            return Shape(op, groups, _mean_by_offsets(request), n, k)
        case tuning.RUNS:
            mean = _solve(lambda mean: _rows_by_indices(groups, mean), m, 2 * (m + BLOCK))
            return Shape("contiguous", groups, mean, n, k)
        case tuning.K_OFFSETS:
            return Shape("k_grouped", groups, m, n, _mean_k(request))
        case tuning.LIST:
            count = _solve(lambda count: count * (m * n + 1) // (m * n), groups, groups)
            return Shape("list", count, m, n, k)
    raise ValueError("it is for no known kind of product")


def _jobs(table: tuning.Table) -> list[Job]:
    jobs = []
    # Tuning a contiguous shape makes two entries. The one by offsets says more about its rows.
    shapes_by_indices: dict[Request, Shape] = {}
    for request, is_specialized in sorted(
        table.entries, key=lambda entry: entry.request.grouping == tuning.RUNS
    ):
        try:
            shape = shapes_by_indices.get(request) or _shape(request)
        except ValueError as error:
            raise ValueError(
                f"{table.path} has the entry {' '.join(map(str, request))}, but {error}; "
                "move that table away"
            ) from None
        if shape.op == "contiguous":
            rows = _rows_by_indices(shape.groups, shape.m)
            by_indices = request._replace(grouping=tuning.RUNS, rows=rows, has_few_rows=0)
            shapes_by_indices[by_indices] = shape
        options = bool(request.batch_invariant), request.num_sms or None
        jobs.append(Job(shape, *options, specialize=is_specialized))
    return jobs


def stored_jobs(gpu: int | None) -> list[Job]:
    """For the entries of every build's table for this model of GPU, or for the CPU."""
    in_use, tables = tuning.table(gpu), tuning.all_tables()
    for table in tables:
        if table.fault:
            print(f"octile: {table}, so it is passed over", file=sys.stderr)
    jobs = [job for table in tables if table.device == in_use.device for job in _jobs(table)]
    if not jobs:
        raise ValueError(
            f"there is nothing to tune again, since no table for {in_use.device} can be read; "
            "`octile info` lists the tables"
        )
    return jobs
