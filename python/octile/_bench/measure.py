"""Checks and times one shape."""

from dataclasses import dataclass

import torch

from octile import _plans
from octile._bench import check, peers, timing, workloads
from octile._bench.suites import RECORDED_ON, RECORDED_TRITON_US, Shape


class WrongResultError(RuntimeError):
    pass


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


def measure(suite: str, shape: Shape, device: torch.device) -> Result:
    work = workloads.build(shape, device)
    expected = check.expected_results(work)
    for name, contender in work.octile.items():
        if not check.is_right(contender, work, expected):
            raise WrongResultError(f"{name} gave a wrong result for {shape}")
    work.octile["octile"].run(0)
    plan = str(_plans.last_plan())

    contenders = dict(work.octile)
    dropped = {}
    for name, contender in peers.contenders(work).items():
        try:
            if check.is_right(contender, work, expected):
                contenders[name] = contender
            else:
                dropped[name] = "wrong result"
        except (RuntimeError, ValueError) as refusal:
            dropped[name] = str(refusal).strip().partition("\n")[0]
    del expected

    on_gpu = device.type == "cuda"
    times = timing.race(
        {
            name: timing.Batch(contender.run, len(work.weights), work.floor_us(), on_gpu)
            for name, contender in contenders.items()
        }
    )
    if on_gpu and shape in RECORDED_TRITON_US and RECORDED_ON in torch.cuda.get_device_name(device):
        times["triton_recorded"] = RECORDED_TRITON_US[shape]
    return Result(suite, shape, plan, work.floor_us() if on_gpu else None, times, dropped)
