"""Checks and times one shape."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from octile._bench import peers
from octile._bench.expert_layer import ExpertLayer
from octile._bench.suites import RECORDED_ON, RECORDED_TRITON_US
from octile._measure import check, timing, workloads
from octile._measure.shape import Shape
from octile._runtime import planner, tuning
from octile._runtime.text import first_line


class WrongResultError(RuntimeError):
    pass


class Conditions(NamedTuple):
    batch_invariant: bool = False
    interleaved: bool = False  # with a kernel that knows nothing of dependent launch


@dataclass
class Result:
    suite: str
    shape: Shape
    plan: str
    floor_us: float | None  # on a GPU
    times_us: dict[str, float]
    dropped: dict[str, str]  # the peers that were not timed, and why

    def fastest_peer(self) -> str | None:
        others = [name for name in self.times_us if not name.startswith("octile")]
        return min(others, key=self.times_us.__getitem__, default=None)

    def speedup(self) -> float | None:
        peer = self.fastest_peer()
        return None if peer is None else self.times_us[peer] / self.times_us["octile"]


_Runs = dict[str, Callable[[int], object]]


def _checked_peers(
    work: workloads.Workload, expected: list[torch.Tensor], dropped: dict[str, str]
) -> _Runs:
    """Those that get the right answer. The others go into `dropped`."""
    runs = {}
    for name, contender in peers.contenders(work).items():
        try:
            if check.is_right(contender, work, expected):
                runs[name] = contender.run
            else:
                dropped[name] = "wrong result"
        except (RuntimeError, ValueError) as refusal:
            dropped[name] = first_line(refusal)
    return runs


def _followed_by_kernel(runs: _Runs, device: torch.device) -> _Runs:
    values = torch.zeros(1024, device=device)

    def run_both(run: Callable[[int], object], copy: int) -> None:
        run(copy)
        values.neg_()

    return {name: functools.partial(run_both, run) for name, run in runs.items()}


def _race(
    runs: _Runs, copies: int, floor_us: float, device: torch.device, conditions: Conditions
) -> dict[str, float]:
    if conditions.interleaved:
        runs = _followed_by_kernel(runs, device)
    on_gpu = device.type == "cuda"
    return timing.race(
        {name: timing.Batch(run, copies, floor_us, on_gpu) for name, run in runs.items()}
    )


def _measure_layer(
    suite: str, shape: Shape, device: torch.device, conditions: Conditions
) -> Result:
    layer = ExpertLayer(shape, device, conditions.batch_invariant)
    if not layer.is_right():
        raise WrongResultError(f"octile gave a wrong result for {shape}")
    plan = f"down: {planner.last_plan()}"
    dropped: dict[str, str] = {}
    first, second = (
        _checked_peers(work, check.expected_results(work), dropped) for work in layer.products
    )
    runs: _Runs = {"octile": layer.run}
    runs |= {name: layer.in_turn([first[name], second[name]]) for name in first if name in second}
    on_gpu = device.type == "cuda"
    times = _race(runs, layer.copies, layer.floor_us(), device, conditions)
    return Result(suite, shape, plan, layer.floor_us() if on_gpu else None, times, dropped)


def measure(suite: str, shape: Shape, device: torch.device, conditions: Conditions) -> Result:
    if shape.op == "moe":
        return _measure_layer(suite, shape, device, conditions)
    work = workloads.build(shape, device)
    if conditions.batch_invariant:
        work.options["batch_invariant"] = True
    expected = check.expected_results(work)
    for name, contender in work.octile.items():
        if not check.is_right(contender, work, expected):
            raise WrongResultError(f"{name} gave a wrong result for {shape}")
    work.octile["octile"].run(0)
    plan = str(planner.last_plan()) + (", specialized" if tuning.last_was_specialized() else "")

    dropped: dict[str, str] = {}
    runs = {name: contender.run for name, contender in work.octile.items()}
    runs |= _checked_peers(work, expected, dropped)
    del expected

    on_gpu = device.type == "cuda"
    times = _race(runs, len(work.weights), work.floor_us(), device, conditions)
    if on_gpu and shape in RECORDED_TRITON_US and RECORDED_ON in torch.cuda.get_device_name(device):
        times["triton_recorded"] = RECORDED_TRITON_US[shape]
    return Result(suite, shape, plan, work.floor_us() if on_gpu else None, times, dropped)
