"""Times many plans of many products on a GPU, behind other kernels, and records the times."""

import argparse
import collections
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy
import torch

import octile
from octile._measure import context, timing
from octile._measure.workloads import Workload
from octile._runtime import planner, tuning
from octile._runtime.planner import Plan
from octile._tune.search import Product
from tools.planner import cases, record

_FINALISTS = 6
_FINAL_BURST_US = 800
_PLANS_BETWEEN_REFERENCES = 6
# Plans that the rough model puts further behind are never chosen, and teach the fit nothing.
_FITTED_SLACK = 1.5


def _selection(plans: list[Plan], count: int, draw: random.Random) -> list[Plan]:
    """Every kernel's favourites with and without a split, the planner's, and some long shots."""
    seen: collections.Counter[tuple[int, bool]] = collections.Counter()
    chosen = []
    for rank, plan in enumerate(plans):
        kind = plan.kernel, plan.k_splits > 1
        seen[kind] += 1
        if seen[kind] == 1 or (seen[kind] <= 3 and rank < len(plans) // 2):
            chosen.append(plan)
    rest = [plan for plan in plans if plan not in chosen]
    favourites = max(count - len(chosen), count // 2)
    others = rest[favourites:]
    return chosen + rest[:favourites] + draw.sample(others, min(len(others), count // 6))


def _plausible(plans: list[Plan], slack: float) -> list[Plan]:
    rough_us = [planner.rough_us(plan) for plan in plans]
    limit_us = slack * min(rough_us)
    return [plan for plan, us in zip(plans, rough_us, strict=True) if us <= limit_us]


def _own_norm(device: torch.device) -> Callable[[], object]:
    """It lets a product start sooner than other libraries' kernels do: beside the one before."""
    rows, gain = (torch.ones(sizes, device=device).bfloat16() for sizes in ((16, 4096), 4096))
    out = octile.quantize(rows)
    return lambda: octile.rms_norm_quantize(rows, gain, out=out)


def _screen(product: Product, work: Workload, plans: list[Plan]) -> dict[Plan, float]:
    """Each plan's microseconds. The planner's choice recurs, to follow the clocks."""
    copies = itertools.cycle(range(len(work.weights)))
    contexts = len(product.kernels_in_front)
    calls = max(1, min(round(200 / work.floor_us()), 6 * contexts))
    calls = calls - calls % contexts or calls
    order, graphs = [], []
    for number, plan in enumerate(plans):
        order += [product.plans[0], plan] if number % _PLANS_BETWEEN_REFERENCES == 0 else [plan]
    for plan in order:
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin()
        run = product.in_context(plan)
        for copy in itertools.islice(copies, calls):
            run(copy)
        graphs[-1].capture_end()

    references = numpy.arange(0, len(order), _PLANS_BETWEEN_REFERENCES + 1)
    passes = []
    for _ in range(3):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
        graphs[-1].replay()
        events[0].record()
        for graph, event in zip(graphs, events[1:], strict=True):
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times = numpy.array([start.elapsed_time(end) for start, end in itertools.pairwise(events)])
        drift = [
            numpy.median(times[references[max(0, at - 1) : at + 2]])
            for at in range(len(references))
        ]
        ratios = times / numpy.interp(range(len(order)), references, drift)
        ratios[references] = 1
        passes.append(ratios * numpy.median(drift) * 1e3 / calls)
    # The first pass uploads the graphs, and brings the card to its power limit.
    return dict(zip(order, numpy.mean(passes[1:], axis=0).tolist(), strict=True))


def _confirm(product: Product, screened: dict[Plan, float]) -> dict[Plan, float]:
    """The least of many noisy times flatters its plan, so the leaders are timed again."""
    leaders = sorted(screened, key=screened.__getitem__)[:_FINALISTS]
    finalists = dict.fromkeys([product.plans[0], *leaders])
    times = timing.race({plan: product.batch(plan, 2) for plan in finalists}, _FINAL_BURST_US)
    change = statistics.median(times[plan] / screened[plan] for plan in finalists)
    return {plan: us * change for plan, us in screened.items()} | times


def _time_plans(case: cases.Case, count: int, judges: bool, draw: random.Random) -> record.Timings:
    device = torch.device("cuda")
    work = case.build(device)
    del work.weights[max(2, round(500 / work.floor_us())) :]  # a long call flushes L2 by itself
    product = Product(work, work.octile[case.call], context.default_contexts(device))
    product.kernels_in_front.append(_own_norm(device))
    request, hardware = planner.last_request()
    plans = product.plans if judges else _plausible(product.plans, _FITTED_SLACK)
    plans = _selection(plans, count if work.floor_us() < 100 else count * 2 // 3, draw)
    draw.shuffle(plans)
    times = _screen(product, work, plans)
    if judges:
        times = _confirm(product, times)
    work.octile.clear()  # a cycle, which would hold the tensors
    named = {record.name_of(plan): us for plan, us in times.items()}
    return record.Timings(str(case.shape), request, hardware, named)


def sweep(
    chosen: Iterable[cases.Case], plans: int, judges: bool, seconds: float
) -> Iterator[record.Timings]:
    """A sweep that `judges` the planner takes more care to find each product's best plan."""
    draw, deadline = random.Random(0), time.monotonic() + seconds
    with tuning.in_use(False), torch.cuda.stream(torch.cuda.Stream()):
        for case in itertools.takewhile(lambda _: time.monotonic() < deadline, chosen):
            yield _time_plans(case, plans, judges, draw)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the .json.xz to write")
    parser.add_argument("--held-out", action="store_true", help="the models that are not fitted")
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--plans", type=int, default=60, help="about how many for each product")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ops", nargs="+", choices=cases.OPS, default=list(cases.OPS))
    arguments = parser.parse_args()
    models = cases.HELD_OUT if arguments.held_out else cases.FITTED
    chosen = cases.cases(models, arguments.seed, arguments.ops)
    products = list(sweep(chosen, arguments.plans, arguments.held_out, arguments.seconds))
    device = torch.cuda.get_device_name()
    record.write(arguments.file, record.Sweep(device, record.kernels_id(), products))


if __name__ == "__main__":
    main()
