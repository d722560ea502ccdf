"""Scores this build's planner on recorded sweeps, and fails if they timed other kernels."""

import argparse
import statistics
from pathlib import Path

from tools.planner import record


def slowdown(timings: record.Timings) -> float | None:
    """The chosen plan's time over the best that was found, or None if it was not timed."""
    chosen_us = timings.times_us.get(record.name_of(timings.candidates()[0]))
    return chosen_us and chosen_us / min(timings.times_us.values())


def report(path: Path, sweep: record.Sweep) -> None:
    scores = sorted((ratio, each.shape) for each in sweep.products if (ratio := slowdown(each)))
    mean = statistics.mean(ratio for ratio, _ in scores)
    print(f"{path}: the choice was timed for {len(scores)} of {len(sweep.products)} products.")
    print(f"It is over 10% slower than the best for {sum(ratio > 1.1 for ratio, _ in scores)}.")
    print(f"It is {mean - 1:.1%} slower on average, and at worst:")
    for ratio, shape in scores[:-6:-1]:
        print(f"  {ratio - 1:6.1%} {shape}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="+", help="files that `sweep` wrote")
    stale = []
    for path in parser.parse_args(arguments).sweeps:
        sweep = record.read(path)
        report(path, sweep)
        if sweep.kernels != record.kernels_id():
            stale.append(str(path))
    if stale:
        raise SystemExit(
            f"{', '.join(stale)} timed other kernels than this build's; sweep again, as "
            "docs/architecture.md describes"
        )


if __name__ == "__main__":
    main()
