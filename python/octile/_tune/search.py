"""Finds one product's fastest plan: a glance at many, a race of a few, and a rematch."""

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octile._measure import check, timing
from octile._measure.context import Context, behind, kernel_in_front
from octile._measure.workloads import Contender, Workload
from octile._runtime import planner, tuning
from octile._runtime.planner import Plan

_LEAST_SCREENED = 8
_FINALISTS = 4
# A graph for screening has this much less work than the benchmark's, to be quick to capture.
_SCREEN_SHORTENING = 5
_FINAL_BURST_US = 2000
_REMATCH_BURST_US = 6000
# Smaller gains do not repeat.
_LEAST_SPEEDUP = 1.01


class Outcome(NamedTuple):
    plan: Plan
    default_us: float
    us: float


class Product:
    """A call on a workload's tensors, which can be made with any plan.

    Timed calls take the contexts in turn, so a time is the mean over them.
    """

    def __init__(
        self,
        work: Workload,
        contender: Contender,
        contexts: Sequence[Context] = (Context.BACK_TO_BACK,),
    ) -> None:
        self._work, self._contender = work, contender
        self.kernels_in_front = [kernel_in_front(context, work) for context in contexts]
        if work.out.is_cuda:
            torch.cuda.empty_cache()  # torch keeps dead graphs' memory, even if a capture needs it
        contender.run(0)
        self.plans = list(dict.fromkeys(planner.candidates()))

    def run(self, plan: Plan, copy: int = 0) -> None:
        with planner.forced(plan):
            self._contender.run(copy)

    def in_context(self, plan: Plan) -> Callable[[int], object]:
        """`run` for a copy of the weights, behind the kernel in front."""
        return behind(self.kernels_in_front, functools.partial(self.run, plan))

    def is_right(self, plan: Plan, expected: list[Tensor]) -> bool:
        with planner.forced(plan):
            return check.is_right(self._contender, self._work, expected)

    def bits(self, plan: Plan) -> Tensor:
        self._work.out.fill_(1)
        self.run(plan)
        return self._work.out.contiguous().view(torch.uint8).clone()

    def batch(self, plan: Plan, shortening: int = 1) -> timing.Batch:
        work, run = self._work, self.in_context(plan)
        return timing.Batch(run, len(work.weights), work.floor_us() * shortening, work.out.is_cuda)

    def save(self, plan: Plan, cubin: bytes = b"") -> None:
        self.run(plan)
        tuning.save_last_plan(cubin)

    def program(self, plan: Plan) -> str:
        self.run(plan)
        return tuning.last_program()


def _screen(product: Product, seconds: float) -> list[Plan]:
    """The plans that there was time for, fastest first. The planner's favourites go first."""
    deadline = time.perf_counter() + seconds
    times: dict[Plan, float] = {}
    for plan in product.plans:
        if len(times) >= _LEAST_SCREENED and time.perf_counter() > deadline:
            break
        times[plan] = product.batch(plan, _SCREEN_SHORTENING).us_per_call(1)
    return sorted(times, key=times.__getitem__)


def rematch(holder: timing.Batch, challenger: timing.Batch) -> tuple[float, float]:
    """The holder's time, and the winner's. A challenger must win clearly."""
    times = timing.race({"holder": holder, "challenger": challenger}, _REMATCH_BURST_US)
    wins = times["holder"] > times["challenger"] * _LEAST_SPEEDUP
    return times["holder"], times["challenger" if wins else "holder"]


def search(product: Product, expected: list[Tensor], seconds: float) -> Outcome:
    default = product.plans[0]
    if not product.is_right(default, expected):
        raise RuntimeError(f"{default!r} gave a wrong result; please report this")
    finalists = dict.fromkeys([default, *_screen(product, seconds)[:_FINALISTS]])
    batches = {plan: product.batch(plan) for plan in finalists}
    times = timing.race(batches, _FINAL_BURST_US)
    best = min(times, key=times.__getitem__)
    if best != default:
        # The least of many noisy times flatters its plan, so only a fresh race counts.
        default_us, us = rematch(batches[default], batches[best])
        if us < default_us:
            if product.is_right(best, expected):
                return Outcome(best, default_us, us)
            warnings.warn(f"tune: {best!r} gave a wrong result; please report this", stacklevel=1)
    return Outcome(default, times[default], times[default])
