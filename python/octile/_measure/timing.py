"""Times calls as a serving engine makes them: from a CUDA graph, one after another."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

BURST_US = 15_000
_ROUNDS = 5
# Long enough that the gap between two replays does not count.
_GRAPH_US = 1000
_MOST_CALLS = 256

_Name = TypeVar("_Name")


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Batch:
    """Calls that cycle through the weights' copies."""

    def __init__(
        self,
        run: Callable[[int], object],
        copies: int,
        guess_us: float,
        on_gpu: bool,
        pool: Any = None,
    ) -> None:
        """Batches with the same `pool` share the memory that their calls allocate."""
        self.calls = copies * max(1, int(min(_GRAPH_US / guess_us, _MOST_CALLS)) // copies)
        self._run = run
        self._graph = torch.cuda.CUDAGraph() if on_gpu else None
        if self._graph is None:
            self.calls = 1
            return
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            run(0)  # cuBLAS sets up a workspace for each stream
            self._graph.capture_begin(pool)
            try:
                for call in range(self.calls):
                    run(call % copies)
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()

    def us_per_call(self, replays: int) -> float:
        if self._graph is None:
            started = time.perf_counter()
            for _ in range(replays):
                self._run(0)
            return (time.perf_counter() - started) * 1e6 / replays
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # keeps the GPU busy while the timed replays are queued
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (replays * self.calls)


def race(batches: Mapping[_Name, Batch], burst_us: float = BURST_US) -> dict[_Name, float]:
    """Each contender's median time in microseconds.

    They take turns in short bursts, and a different one leads each round, so that all meet the same
    clocks and temperature.
    """
    replays = {
        name: math.ceil(burst_us / (batch.us_per_call(1) * batch.calls))
        for name, batch in batches.items()
    }
    names = list(batches)
    times: dict[_Name, list[float]] = {name: [] for name in names}
    for _ in range(_ROUNDS):
        for name in names:
            times[name].append(batches[name].us_per_call(replays[name]))
        names.append(names.pop(0))
    return {name: statistics.median(values) for name, values in times.items()}
