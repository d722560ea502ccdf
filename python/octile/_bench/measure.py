"""Checks and times one shape."""

import functools
import gc
from collections.abc import Callable
from typing import NamedTuple

import torch

from octile._bench import peers
from octile._bench.block import Block
from octile._bench.moe_layer import MoeLayer
from octile._bench.result import Result, Times, plainest
from octile._bench.suites import RECORDED_ON, RECORDED_TRITON_US
from octile._bench.training import TrainingStep
from octile._measure import check, timing, workloads
from octile._measure.context import Context, behind, kernel_in_front, quantizer_in_front
from octile._measure.shape import LAYERS, AnyShape, BlockShape, Shape, TrainShape
from octile._runtime import planner, tuning
from octile._runtime.text import first_line


class WrongResultError(RuntimeError):
    pass


class Conditions(NamedTuple):
    contexts: list[Context]
    batch_invariant: bool = False
    burst_us: float = timing.BURST_US

    def options(self) -> dict[str, bool]:
        """For Octile's own products."""
        return {"batch_invariant": True} if self.batch_invariant else {}


_WRONG = "wrong result"

_Runs = dict[str, Callable[[int], object]]


def _passes(name: str, is_right: Callable[[], bool], dropped: dict[str, str]) -> bool:
    """A contender that refuses the shape, or gets it wrong, goes into `dropped`."""
    try:
        if is_right():
            return True
        dropped[name] = _WRONG
    except (RuntimeError, ValueError) as refusal:
        dropped[name] = first_line(refusal)
    return False


def _checked_peers(
    work: workloads.Workload, expected: list[torch.Tensor], dropped: dict[str, str]
) -> _Runs:
    return {
        name: contender.run
        for name, contender in peers.contenders(work).items()
        if _passes(name, functools.partial(check.is_right, contender, work, expected), dropped)
    }


def _race_behind(
    kernels: dict[Context, Callable[[], object]],
    runs: _Runs,
    copies: int,
    floor_us: float,
    device: torch.device,
    conditions: Conditions,
) -> dict[Context, Times]:
    """The contexts share each contender's burst, so more of them take little more time."""
    batches = {
        (name, context): timing.Batch(
            behind([kernel], run), copies, floor_us, device.type == "cuda"
        )
        for name, run in runs.items()
        for context, kernel in kernels.items()
    }
    times = timing.race(batches, conditions.burst_us / len(kernels))
    return {context: {name: times[name, context] for name in runs} for context in kernels}


def _last_plan() -> str:
    return str(planner.last_plan()) + (", specialized" if tuning.last_was_specialized() else "")


def _measure_block(
    suite: str, shape: BlockShape, device: torch.device, conditions: Conditions
) -> Result:
    block = Block(shape, device, conditions.options())
    expected = block.expected()
    runs: _Runs = {
        "octile": block.run_octile,
        "octile_gated": functools.partial(block.run_octile, gated_epilogue=True),
    }
    for name, run in runs.items():
        if not block.is_right(run, expected):
            raise WrongResultError(f"{name} gave a wrong result for {shape}")
    plan = f"down: {_last_plan()}"
    dropped: dict[str, str] = {}
    for name, run in peers.block_contenders(block).items():
        if _passes(name, functools.partial(block.is_right, run, expected), dropped):
            runs[name] = run

    on_gpu, copies, floor_us = device.type == "cuda", len(block.weights), block.floor_us()
    batches = {name: timing.Batch(run, copies, floor_us, on_gpu) for name, run in runs.items()}
    times = timing.race(batches, conditions.burst_us)
    return Result(suite, shape, plan, floor_us if on_gpu else None, times, dropped)


def _measure_layer(
    suite: str, shape: Shape, device: torch.device, conditions: Conditions
) -> Result:
    layer = MoeLayer(shape, device, conditions.batch_invariant)
    expected = layer.expected()
    if not layer.octile_is_right(expected):
        raise WrongResultError(f"octile gave a wrong result for {shape}")
    plan = f"down: {planner.last_plan()}"
    dropped: dict[str, str] = {}
    runs: _Runs = {"octile": layer.run_octile}
    for name, run in peers.layer_contenders(layer).items():
        if _passes(name, functools.partial(layer.peer_is_right, run, expected), dropped):
            runs[name] = run

    kernels = {context: quantizer_in_front(context, device) for context in conditions.contexts}
    times = _race_behind(kernels, runs, layer.turns, layer.floor_us(), device, conditions)
    floor_us = layer.floor_us() if device.type == "cuda" else None
    return Result(suite, shape, plan, floor_us, times[plainest(list(times))], dropped, times)


def _measure_training(
    suite: str, shape: TrainShape, device: torch.device, conditions: Conditions
) -> Result:
    step = TrainingStep(shape, device)
    expected, forwards = step.expected(), step.contenders()
    dropped: dict[str, str] = {}
    for name, forward in list(forwards.items()):
        is_right = functools.partial(step.is_right, forward, expected)
        if not (is_right() if name == "octile" else _passes(name, is_right, dropped)):
            del forwards[name]
        if "octile" not in forwards or dropped.get("octile_compiled") == _WRONG:
            raise WrongResultError(f"{name} gave a wrong result for {shape}")
    del expected, is_right

    on_gpu, floor_us = device.type == "cuda", step.floor_us()
    peaks = {name: step.peak_bytes(forward) for name, forward in forwards.items() if on_gpu}
    pool = None
    if on_gpu:
        gc.collect()  # what is left of an autograd graph would bring its stream into the capture
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
    batches = {
        name: timing.Batch(functools.partial(step.run, forward), 1, floor_us, on_gpu, pool)
        for name, forward in forwards.items()
    }
    times = timing.race(batches, conditions.burst_us)
    return Result(suite, shape, "", floor_us if on_gpu else None, times, dropped, {}, peaks)


def _measure_product(
    suite: str, shape: Shape, device: torch.device, conditions: Conditions
) -> Result:
    work = workloads.build(shape, device)
    work.options.update(conditions.options())
    expected = check.expected_results(work)
    for name, contender in work.octile.items():
        if not check.is_right(contender, work, expected):
            raise WrongResultError(f"{name} gave a wrong result for {shape}")
    work.octile["octile"].run(0)
    plan = _last_plan()

    dropped: dict[str, str] = {}
    runs = {name: contender.run for name, contender in work.octile.items()}
    runs |= _checked_peers(work, expected, dropped)
    del expected

    on_gpu = device.type == "cuda"
    kernels = {context: kernel_in_front(context, work) for context in conditions.contexts}
    times = _race_behind(kernels, runs, len(work.weights), work.floor_us(), device, conditions)
    if on_gpu and shape in RECORDED_TRITON_US and RECORDED_ON in torch.cuda.get_device_name(device):
        for each in times.values():
            each["triton_recorded"] = RECORDED_TRITON_US[shape]
    floor_us = work.floor_us() if on_gpu else None
    return Result(suite, shape, plan, floor_us, times[plainest(list(times))], dropped, times)


def measure(suite: str, shape: AnyShape, device: torch.device, conditions: Conditions) -> Result:
    if isinstance(shape, BlockShape):
        return _measure_block(suite, shape, device, conditions)
    if isinstance(shape, TrainShape):
        return _measure_training(suite, shape, device, conditions)
    if shape.op in LAYERS:
        return _measure_layer(suite, shape, device, conditions)
    return _measure_product(suite, shape, device, conditions)
