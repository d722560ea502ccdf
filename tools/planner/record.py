"""A sweep's timings, as compressed JSON, with the GPU and the kernels that they were taken on."""

import hashlib
import json
import lzma
import re
from pathlib import Path
from typing import NamedTuple

from octile._runtime import planner, tuning

FORMAT = 2


class Timings(NamedTuple):
    shape: str
    request: planner.Request
    hardware: planner.Hardware
    times_us: dict[str, float]  # by `name_of`

    def candidates(self) -> list[planner.Plan]:
        """Those of this build, favourite first."""
        planner.assume_request(self.request, self.hardware)
        return planner.candidates()


class Sweep(NamedTuple):
    device: str
    kernels: str  # from `kernels_id`
    products: list[Timings]


def name_of(plan: planner.Plan) -> str:
    """It outlives changes to the kernel table, and leaves out what is not the model's to choose."""
    return f"{plan} {plan.clusters} {plan.stages} {plan.output_buffer}"


def kernels_id(headers: dict[str, bytes] | None = None) -> str:
    """A checksum of the GEMM kernel's code, by default this build's. Comments do not count."""
    headers = headers or tuning.kernel_headers()
    names = ["gemm/sm90/kernel/gemm_kernel.cuh"]
    for name in names:  # which grows
        included = re.findall(r'#include "(.+?)"', headers[name].decode())
        names += [each for each in included if each not in names]
    code = (re.sub(rb"//.*|#include.*|\s", b"", headers[name]) for name in names)
    return hashlib.sha256(b"".join(sorted(code))).hexdigest()[:16]


def write(path: Path, sweep: Sweep) -> None:
    """Plans are numbered, to keep the file small."""
    names = sorted({name for product in sweep.products for name in product.times_us})
    numbers = {name: number for number, name in enumerate(names)}
    products = []
    for shape, request, hardware, times_us in sweep.products:
        timed = sorted(times_us)
        times = [float(f"{times_us[name]:.4g}") for name in timed]
        products.append([shape, request, hardware, [numbers[name] for name in timed], times])
    contents = sweep._asdict() | {"format": FORMAT, "plans": names, "products": products}
    path.write_bytes(lzma.compress(json.dumps(contents, separators=(",", ":")).encode()))


def read(path: Path) -> Sweep:
    contents = json.loads(lzma.decompress(path.read_bytes()))
    if contents["format"] != FORMAT:
        raise ValueError(f"{path} has format {contents['format']}, and not {FORMAT}")
    products = [
        Timings(
            shape,
            planner.Request(*request),
            planner.Hardware(*hardware),
            {contents["plans"][number]: us for number, us in zip(numbers, times, strict=True)},
        )
        for shape, request, hardware, numbers, times in contents["products"]
    ]
    return Sweep(contents["device"], contents["kernels"], products)
