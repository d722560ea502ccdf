"""Takes shapes through the search, and then through their specialized kernels."""

import contextlib
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from octile._measure import check, workloads
from octile._measure.shape import Shape
from octile._runtime.planner import Plan
from octile._tune.nvrtc import CompileError, Compiler
from octile._tune.search import Product, search
from octile._tune.specialize import speedup_from

# The workloads' calls that plan each time, and how a result tells them apart.
_CALLS = {"octile": "", "octile_offsets": " by offsets"}
_MOST_COMPILERS = 16


@dataclass(frozen=True)
class Tuned:
    """What was saved for a shape. The times are equal where the planner's own plan was kept."""

    shape: str
    plan: str
    default_us: float
    tuned_us: float
    specialized: bool = False

    def __str__(self) -> str:
        gain = f" -> {self.tuned_us:.2f} us, {self.default_us / self.tuned_us:.2f}x"
        verdict = gain if self.tuned_us < self.default_us else " us, the default"
        plan = f"{self.plan}, specialized" if self.specialized else self.plan
        return f"{self.shape}: {self.default_us:.2f}{verdict} ({plan})"


class _Winner(NamedTuple):
    call: str
    plan: Plan
    result: Tuned
    program: str


@contextlib.contextmanager
def _working_on(device: torch.device) -> Iterator[None]:
    """Spares the caller's current device and random numbers, which workloads seed."""
    gpus = range(0 if device.index is None else torch.cuda.device_count())
    current = contextlib.nullcontext() if device.index is None else torch.cuda.device(device)
    with current, torch.random.fork_rng(gpus):
        yield


@contextlib.contextmanager
def _compiling_threads() -> Iterator[ThreadPoolExecutor]:
    # One core is left for timing.
    pool = ThreadPoolExecutor(max(1, min(len(os.sched_getaffinity(0)) - 1, _MOST_COMPILERS)))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass
class Tuner:
    device: torch.device
    options: dict[str, Any]
    seconds: float
    shows_progress: bool

    def run(self, shapes: list[Shape], compiler: Compiler | None) -> list[Tuned]:
        """Kernels compile while later shapes are searched. Each result is saved as it comes."""
        winners: dict[Shape, list[_Winner]] = {}
        cubins: dict[str, Future[bytes]] = {}  # by program
        with _working_on(self.device), _compiling_threads() as pool:
            for number, shape in enumerate(shapes, 1):
                with self._workload(shape) as work:
                    winners[shape] = list(self._search(work))
                for winner in winners[shape]:
                    self._show(f"[{number}/{len(shapes)}] {winner.result}")
                    # A list's sizes are in device memory, and differ between its problems.
                    if compiler is not None and shape.op != "list":
                        cubins[winner.program] = pool.submit(compiler.compile, winner.program)

            results = []
            for number, shape in enumerate(shapes, 1):
                for winner in winners[shape]:
                    result = winner.result
                    if cubin := cubins.get(winner.program):
                        result, text = self._specialize(shape, winner, cubin)
                        self._show(f"[specializing {number}/{len(shapes)}] {text}")
                    results.append(result)
        return results

    def _show(self, line: str) -> None:
        if self.shows_progress:
            print(line, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def _workload(self, shape: Shape) -> Iterator[workloads.Workload]:
        work = workloads.build(shape, self.device)
        work.options.update(self.options)
        yield work
        work.octile.clear()  # a cycle, which would hold the tensors until a full collection

    def _search(self, work: workloads.Workload) -> Iterator[_Winner]:
        expected = check.expected_results(work)
        for call in filter(work.octile.__contains__, _CALLS):
            product = Product(work, work.octile[call])
            plan, default_us, us = search(product, expected, self.seconds)
            product.save(plan)
            result = Tuned(f"{work.shape}{_CALLS[call]}", str(plan), default_us, us)
            yield _Winner(call, plan, result, product.program(plan))

    def _specialize(self, shape: Shape, winner: _Winner, cubin: Future[bytes]) -> tuple[Tuned, str]:
        """The final result, and what to say of it."""
        result = winner.result
        if isinstance(error := cubin.exception(), CompileError):
            return result, f"{result.shape}: not kept, since {error}"
        with self._workload(shape) as work:
            product = Product(work, work.octile[winner.call])
            speedup = speedup_from(cubin.result(), product, winner.plan)
        if speedup == 1:
            return result, f"{result.shape}: not kept, since it is no faster"
        result = replace(result, tuned_us=result.tuned_us / speedup, specialized=True)
        return result, str(result)
