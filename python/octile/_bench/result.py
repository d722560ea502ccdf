"""A shape's times, and the speed-ups that follow from them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from octile._measure.context import Context
from octile._measure.shape import AnyShape

DROP_IN = "octile_drop_in"
EAGER_BF16 = "bf16"

Times = dict[str, float]
"""Each contender's, in microseconds."""
Ratio = Callable[[Times], float | None]


def over_fastest_peer(times: Times) -> float | None:
    peers = [us for name, us in times.items() if not name.startswith("octile")]
    return min(peers) / times["octile"] if peers else None


def drop_in_over_deep_gemm(times: Times) -> float | None:
    peers = [us for name, us in times.items() if name.startswith("deepgemm")]
    return min(peers) / times[DROP_IN] if peers and DROP_IN in times else None


def over_eager_bf16(times: Times) -> float | None:
    return times[EAGER_BF16] / times["octile"] if EAGER_BF16 in times else None


def plainest(contexts: list[Context]) -> Context:
    """The one whose times stand for a result where there is room for only one."""
    return max(contexts, key=list(Context).index)


@dataclass
class Result:
    suite: str
    shape: AnyShape
    plan: str
    floor_us: float | None  # on a GPU
    times_us: Times  # of a block, or in the plainest of `contexts`
    dropped: dict[str, str]  # the contenders that were not timed, and why
    contexts: dict[Context, Times] = field(default_factory=dict)  # a block has none
    peak_bytes: dict[str, int] = field(default_factory=dict)  # of a training step, on a GPU

    def memory_over_eager_bf16(self) -> float | None:
        peaks = self.peak_bytes
        return peaks["octile"] / peaks[EAGER_BF16] if EAGER_BF16 in peaks else None

    def scored_contexts(self) -> list[Context]:
        """Back to back counts only if there is nothing else."""
        in_context = [each for each in self.contexts if each != Context.BACK_TO_BACK]
        return list(in_context or self.contexts)

    def scored_times(self) -> list[Times]:
        return [self.contexts[each] for each in self.scored_contexts()] or [self.times_us]

    def speedup(self, ratio: Ratio, context: Context | None = None) -> float | None:
        """In one context, or the geometric mean over those that are scored."""
        if context is not None:
            return ratio(self.contexts[context]) if context in self.contexts else None
        ratios = [value for times in self.scored_times() if (value := ratio(times))]
        return statistics.geometric_mean(ratios) if ratios else None


class Score(NamedTuple):
    mean: float  # geometric
    worst: float
    worst_shape: str


def score(results: list[Result], ratio: Ratio, context: Context | None = None) -> Score | None:
    speedups = {
        str(result.shape): speedup
        for result in results
        if (speedup := result.speedup(ratio, context))
    }
    if not speedups:
        return None
    worst = min(speedups, key=speedups.__getitem__)
    return Score(statistics.geometric_mean(speedups.values()), speedups[worst], worst)
