"""Scores this build's planner on recorded sweeps. It needs no GPU."""

import argparse
import statistics
from pathlib import Path

from tools.planner import record


def slowdown(timings: record.Timings) -> float | None:
    """The chosen plan's time over the best that was found, or None if it was not timed."""
    chosen_us = timings.times_us.get(record.name_of(timings.candidates()[0]))
    return chosen_us and chosen_us / min(timings.times_us.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+", help="files that `sweep` wrote")
    for path in parser.parse_args().sweeps:
        sweep = record.read(path)
        scores = sorted((ratio, each.shape) for each in sweep if (ratio := slowdown(each)))
        mean = statistics.mean(ratio for ratio, _ in scores)
        print(f"{path}: the choice was timed for {len(scores)} of {len(sweep)} products.")
        print(f"It is {mean - 1:.1%} slower than the best on average, and at worst:")
        for ratio, shape in scores[:-6:-1]:
            print(f"  {ratio - 1:6.1%} {shape}")


if __name__ == "__main__":
    main()
