"""The planner's choices, replayed against timings that it was not fitted to."""

import itertools
import re
import statistics
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import octile
from octile._bench.suites import SUITES
from octile._runtime import planner, tuning
from support import per_block, per_row
from tools.planner import cases, fit, judge, record

SWEEPS = sorted((Path(record.__file__).parent / "sweeps").iterdir())
ROUTED = ("masked", "contiguous", "gated", "moe", "k_grouped")


@pytest.fixture(scope="module")
def held_out():
    return record.read(SWEEPS[0])


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.name)
def test_choices_are_near_the_best(path):
    products = record.read(path).products
    scores = [(each.shape, ratio) for each in products if (ratio := judge.slowdown(each))]
    slowdowns = sorted(ratio for _, ratio in scores)
    assert len(slowdowns) >= 0.9 * len(products), "too many choices were never timed; sweep again"
    assert statistics.mean(slowdowns) <= 1.03
    assert slowdowns[len(slowdowns) * 9 // 10] <= 1.1
    # The real sizes of routed groups, which the planner cannot see, may cost a whole round.
    for shape, ratio in scores:
        assert ratio <= (1.5 if shape.startswith(ROUTED) else 1.25), shape


def test_the_benchmark_and_the_held_out_models_are_not_fitted():
    drawn = {case.shape for case in itertools.islice(cases.cases(cases.FITTED, 5), 3000)}
    assert len(drawn) > 1000
    assert drawn.isdisjoint(shape for suite in SUITES.values() for shape in suite.shapes)
    assert set(cases.FITTED).isdisjoint(cases.HELD_OUT)


@pytest.mark.parametrize("factor", [1, 1000])
def test_features_do_not_grow_with_the_problem(held_out, factor):
    for timings in held_out.products[:20]:
        larger = timings.request._replace(rows=timings.request.rows * factor)
        for plan in timings._replace(request=larger).candidates()[::10]:
            features = planner.features(plan)
            assert len(features) == 70, "two features have one name"
            for name, value in features.items():
                assert 0 <= value <= 1.01, (timings.shape, plan, name)


def test_fitting_improves_on_the_rough_model_for_other_products(held_out, monkeypatch):
    monkeypatch.setattr(fit, "_STEPS", 600)
    network = fit.fit(fit.gather(held_out.products[:120:2]), is_old=torch.arange(60) < 10)
    unseen = fit.gather(held_out.products[1:120:2])

    def mean_log_time(estimates):
        chosen = estimates.masked_fill(~unseen.is_real, torch.inf).argmin(1, keepdim=True)
        return unseen.log_times.gather(1, chosen).mean()

    corrected = unseen.log_rough + network(unseen.features).squeeze(-1)
    assert mean_log_time(corrected) < mean_log_time(unseen.log_rough) - 0.01
    numbers = re.findall(r"(?m)^[-\d,]+$", fit.source_of(network))
    assert "".join(numbers).count(",") + 3 == sum(each.numel() for each in network.parameters())


def test_timings_of_other_kernels_are_refused(held_out, tmp_path):
    path = tmp_path / "sweep.json.xz"
    current = record.Sweep("a GPU", record.kernels_id(), held_out.products[:3])
    record.write(path, current)
    assert record.read(path) == current
    judge.main([str(path)])
    record.write(path, current._replace(kernels="0" * 16))
    with pytest.raises(SystemExit, match="timed other kernels"):
        judge.main([str(path)])


def test_kernels_are_known_by_their_code_and_not_their_comments():
    headers = tuning.kernel_headers()

    def with_ending(name, text):
        return record.kernels_id(headers | {name: headers[name] + text})

    assert with_ending("sm90/wgmma.cuh", b"\n// A remark.\n") == record.kernels_id()
    assert with_ending("sm90/wgmma.cuh", b"int x;") != record.kernels_id()


def test_the_request_has_the_products_sizes_by_name():
    octile.gemm(per_row(5, 384), per_block(48, 384), num_sms=7, out_dtype=torch.float32)
    request, hardware = planner.last_request()
    assert (request.rows, request.cols, request.k_blocks) == (5, 48, 3)
    assert (request.grouping, request.num_sms, request.output_bytes) == (planner.UNIFORM, 7, 4)
    assert hardware.clusters[1] == hardware.sms


def test_each_new_plan_is_logged_when_that_is_asked_for(monkeypatch):
    script = """
        import numpy, octile
        from octile._runtime import planner
        a, b = (octile.quantize(numpy.ones((rows, 384), "float32")) for rows in (5, 48))
        octile.gemm(a, b), octile.gemm(a, b)
        print(planner.last_plan(), end="")
    """
    monkeypatch.setenv("OCTILE_LOG_PLANS", "1")
    command = [sys.executable, "-B", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    [line] = done.stderr.splitlines()
    request = "dense groups=1 rows=5 cols=48 k_blocks=3 output_bytes=4"
    assert line.startswith(f"octile: {request} -> {done.stdout}, ")
    assert line.endswith("(estimated)")
