"""Random calls of every operation, compared bit for bit.

OCTILE_TEST_SEEDS chooses the cases: one seed, or a range such as 0-19999.
"""

import os

import pytest
import torch

import octile
from cases.case import run_apart, run_together
from cases.operations import plain_case
from cases.random_case import random_case

BATCH = 50  # cases for each wait on the device


def batches():
    first, _, last = os.environ.get("OCTILE_TEST_SEEDS", "0-499").partition("-")
    seeds = range(int(first), int(last or first) + 1)
    parts = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    return [pytest.param(part, id=f"{part[0]}-{part[-1]}") for part in parts]


def titled_case(seed, request, back_end):
    case = random_case(seed)
    test = f"tests/python/test_random.py::{request.node.originalname}"
    case.title = f"seed {seed}; run it alone: OCTILE_TEST_SEEDS={seed} pytest {test} -k {back_end}"
    return case


@pytest.mark.parametrize("seeds", batches())
def test_between_guards(back_end, seeds, request):
    run_together([titled_case(seed, request, back_end) for seed in seeds], back_end)


@pytest.mark.parametrize("seeds", batches())
def test_in_separate_allocations(back_end, seeds, request):
    for seed in seeds:
        run_apart(titled_case(seed, request, back_end), back_end)


FAULTS = {
    "1 elements of <bfloat16": lambda a, out: out.view(torch.int16)[-1, -1].add_(1),
    "2 bytes were written outside": lambda a, out: out.as_strided([out.numel() + 1], [1])[
        -1
    ].zero_(),
    "4 bytes were written outside": lambda a, out: a[1][0, 0].fill_(-1 / 3),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_one_wrong_bit_or_a_stray_write_is_caught(complaint):
    def faulty_gemm(a, out, **arguments):
        FAULTS[complaint](a, octile.gemm(a, out=out, **arguments))

    case = plain_case("dense")
    case.function = faulty_gemm
    with pytest.raises(AssertionError, match=f"^{complaint}"):
        run_together([case], "cpu")
