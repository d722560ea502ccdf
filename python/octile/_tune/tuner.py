"""Takes shapes through the search, and then through their specialized kernels."""

import contextlib
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from octile._measure import check, workloads
from octile._measure.context import Context, default_contexts
from octile._measure.shape import Shape
from octile._runtime.planner import Plan
from octile._tune.nvrtc import CompileError, Compiler
from octile._tune.search import Product, search
from octile._tune.specialize import speedup_from

# The workloads' calls that plan each time, and how a result tells them apart.
_CALLS = {"octile": "", "octile_offsets": " by offsets"}
_MOST_COMPILERS = 16


class Job(NamedTuple):
    """A shape to tune, for calls with these options."""

    shape: Shape
    batch_invariant: bool = False
    num_sms: int | None = None
    specialize: bool = False


@dataclass(frozen=True)
class Tuned:
    """What was saved for a shape. The times are equal where the planner's own plan was kept."""

    shape: str
    plan: str
    default_us: float
    tuned_us: float
    specialized: bool = False
    batch_invariant: bool = False
    num_sms: int | None = None

    def title(self) -> str:
        options = ["batch_invariant"] * self.batch_invariant
        options += [f"num_sms={self.num_sms}"] * (self.num_sms is not None)
        return ", ".join([self.shape, *options])

    def __str__(self) -> str:
        gain = f" -> {self.tuned_us:.2f} us, {self.default_us / self.tuned_us:.2f}x"
        verdict = gain if self.tuned_us < self.default_us else " us, the default"
        plan = f"{self.plan}, specialized" if self.specialized else self.plan
        return f"{self.title()}: {self.default_us:.2f}{verdict} ({plan})"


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
    seconds: float
    shows_progress: bool
    back_to_back: bool = False

    def run(self, jobs: list[Job], compiler: Compiler | None) -> list[Tuned]:
        """Kernels compile while later shapes are searched. Each result is saved as it comes."""
        winners: dict[Job, list[_Winner]] = {}
        cubins: dict[_Winner, Future[bytes]] = {}
        with _working_on(self.device), _compiling_threads() as pool:
            for number, job in enumerate(jobs, 1):
                with self._workload(job) as work:
                    winners[job] = list(self._search(job, work))
                for winner in winners[job]:
                    self._show(f"[{number}/{len(jobs)}] {winner.result}")
                    # A list's sizes are in device memory, and differ between its problems.
                    if compiler is not None and job.specialize and job.shape.op != "list":
                        cubins[winner] = pool.submit(compiler.compile, winner.program)

            results = []
            for number, job in enumerate(jobs, 1):
                for winner in winners[job]:
                    result = winner.result
                    if cubin := cubins.get(winner):
                        result, text = self._specialize(job, winner, cubin)
                        self._show(f"[specializing {number}/{len(jobs)}] {text}")
                    results.append(result)
        return results

    def _show(self, line: str) -> None:
        if self.shows_progress:
            print(line, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def _workload(self, job: Job) -> Iterator[workloads.Workload]:
        work = workloads.build(job.shape, self.device)
        work.options.update(batch_invariant=job.batch_invariant, num_sms=job.num_sms)
        yield work
        work.octile.clear()  # a cycle, which would hold the tensors until a full collection

    def _product(self, work: workloads.Workload, call: str) -> Product:
        contexts = [Context.BACK_TO_BACK] if self.back_to_back else default_contexts(self.device)
        return Product(work, work.octile[call], contexts)

    def _search(self, job: Job, work: workloads.Workload) -> Iterator[_Winner]:
        expected = check.expected_results(work)
        for call in filter(work.octile.__contains__, _CALLS):
            product = self._product(work, call)
            plan, default_us, us = search(product, expected, self.seconds)
            product.save(plan)
            result = Tuned(
                f"{job.shape}{_CALLS[call]}", str(plan), default_us, us,
                batch_invariant=job.batch_invariant, num_sms=job.num_sms,
            )  # fmt: skip
            yield _Winner(call, plan, result, product.program(plan))

    def _specialize(self, job: Job, winner: _Winner, cubin: Future[bytes]) -> tuple[Tuned, str]:
        """The final result, and what to say of it."""
        result = winner.result
        if isinstance(error := cubin.exception(), CompileError):
            return result, f"{result.title()}: not kept, since {error}"
        with self._workload(job) as work:
            product = self._product(work, winner.call)
            speedup = speedup_from(cubin.result(), product, winner.plan)
        if speedup == 1:
            return result, f"{result.title()}: not kept, since it is no faster"
        result = replace(result, tuned_us=result.tuned_us / speedup, specialized=True)
        return result, str(result)
