"""Times contenders in turns, so that all meet the same clocks and temperature."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]

ROUNDS = 7


def as_graph(call: Call) -> Call:
    """Captures `call` in a CUDA graph, after a run that lets libraries set themselves up."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def burst_us(call: Call, repeats: int, on_gpu: bool) -> float:
    call()  # keeps the GPU busy while the timed calls are queued
    if not on_gpu:
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - started) * 1e6 / repeats
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / repeats


def median_us(calls: Mapping[str, Call], repeats: int, on_gpu: bool) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for _ in range(ROUNDS):
        for name in order:
            times[name].append(burst_us(calls[name], repeats, on_gpu))
        order.reverse()
    return {name: statistics.median(values) for name, values in times.items()}
