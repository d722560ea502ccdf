"""The planner's choices, replayed against timings that it was not fitted to."""

import itertools
import statistics
from pathlib import Path

import pytest
import torch

from octile._bench.suites import SUITES
from octile._runtime import planner
from tools.planner import cases, fit, judge, record

SWEEPS = Path(record.__file__).parent / "sweeps"
ROUTED = ("masked", "contiguous", "gated", "moe", "k_grouped")


def sweep(name):
    return record.read(SWEEPS / f"{name}.jsonl.gz")


# The second sweep has groups whose real sizes, which the planner cannot see, cost a whole round.
@pytest.mark.parametrize(
    ("name", "worst_routed"),
    [("h100_held_out", 1.25), ("h100_held_out_2", 1.5), ("h200_held_out", 1.25)],
)
def test_choices_are_near_the_best(name, worst_routed):
    products = sweep(name)
    scores = [(each.shape, ratio) for each in products if (ratio := judge.slowdown(each))]
    slowdowns = sorted(ratio for _, ratio in scores)
    assert len(slowdowns) >= 0.9 * len(products), "too many choices were never timed; sweep again"
    assert statistics.mean(slowdowns) <= 1.03
    assert slowdowns[len(slowdowns) * 9 // 10] <= 1.1
    for shape, ratio in scores:
        assert ratio <= (worst_routed if shape.startswith(ROUTED) else 1.25), shape


def test_no_shape_of_the_benchmark_is_fitted():
    fitted = {each.shape for path in SWEEPS.glob("*_fitted*") for each in record.read(path)}
    drawn = {str(case.shape) for case in itertools.islice(cases.cases(cases.FITTED, 5), 3000)}
    assert len(fitted) > 1000
    assert (fitted | drawn).isdisjoint(
        str(shape) for suite in SUITES.values() for shape in suite.shapes
    )


@pytest.mark.parametrize("factor", [1, 1000])
def test_traits_do_not_grow_with_the_problem(factor):
    for timings in sweep("h100_held_out")[:20]:
        grouping, groups, rows, *rest = timings.request
        larger = timings._replace(request=[grouping, groups, rows * factor, *rest])
        for plan in larger.candidates()[::10]:
            _, traits = planner.analyze(plan)
            assert all(0 <= trait <= 1.01 for trait in traits), (timings.shape, plan)


def test_fitting_improves_on_the_rough_model(monkeypatch):
    monkeypatch.setattr(fit, "_STEPS", 300)
    samples = fit.gather(sweep("h100_held_out")[:20])
    network = fit.fit(samples)

    def mean_log_time(estimates):
        chosen = estimates.masked_fill(~samples.is_real, torch.inf).argmin(1, keepdim=True)
        return samples.log_times.gather(1, chosen).mean()

    corrected = samples.log_rough + network(samples.traits).squeeze(-1)
    assert mean_log_time(corrected) < mean_log_time(samples.log_rough) - 0.01
    assert fit.source_of(network).count("F") == sum(p.numel() for p in network.parameters())
