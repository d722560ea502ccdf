"""A sweep's timings: gzipped JSON, with a line for the header and then one for each product."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from octile._runtime import planner

FORMAT = 1


class Timings(NamedTuple):
    shape: str
    request: list[int]
    times_us: dict[str, float]  # by `name_of`

    def candidates(self) -> list[planner.Plan]:
        """Those of this build, favourite first."""
        planner.assume_request(self.request)
        return planner.candidates()


def name_of(plan: planner.Plan) -> str:
    """It outlives changes to the kernel table, and leaves out what is not the model's to choose."""
    return f"{plan} {plan.clusters} {plan.stages} {plan.output_buffer}"


def write(path: Path, device: str, sweep: Iterable[Timings]) -> None:
    with gzip.open(path, "wt") as file:
        print(json.dumps({"format": FORMAT, "device": device}), file=file)
        for timings in sweep:
            print(json.dumps(timings, separators=(",", ":")), file=file, flush=True)


def read(path: Path) -> list[Timings]:
    with gzip.open(path, "rt") as file:
        header, *products = map(json.loads, file)
    if header["format"] != FORMAT:
        raise ValueError(f"{path} has format {header['format']}, and not {FORMAT}")
    return [Timings(*fields) for fields in products]
