"""Each kernel at a small size, with each tensor in its own allocation: what sanitizers watch."""

import pytest

from cases.case import run_apart
from cases.draw import PlainDraw
from cases.families import (
    FLAT_KERNELS,
    GATHERING_KERNELS,
    GEMM_KERNELS,
    OTHER_FAMILIES,
    flat_cases,
    gathering_cases,
    gemm_cases,
    other_case,
)
from octile._runtime import planner

pytestmark = pytest.mark.sanitizer


@pytest.mark.parametrize("kernel", GEMM_KERNELS)
def test_gemm_kernel(back_end, kernel):
    for case in gemm_cases(PlainDraw(0), GEMM_KERNELS[kernel], 272, back_end)[:2]:
        run_apart(case, back_end)


@pytest.mark.parametrize("kernel", [name for name in GEMM_KERNELS if "outer" in name])
def test_scales_at_the_end_of_shared_memory(back_end, kernel):
    case = gemm_cases(PlainDraw(0), GEMM_KERNELS[kernel], 272, back_end)[-1]
    assert (case.plan.output_buffer, case.plan.k_splits, case.plan.stages) == (
        planner.IN_STAGES,
        1,
        3,
    )
    run_apart(case, back_end)


@pytest.mark.parametrize("kernel", GATHERING_KERNELS)
def test_gathering_kernel(back_end, kernel):
    for case in gathering_cases(PlainDraw(0), GATHERING_KERNELS[kernel], 272, back_end):
        run_apart(case, back_end)


@pytest.mark.parametrize("kernel", FLAT_KERNELS)
def test_gemm_kernel_on_flat_groups(back_end, kernel):
    multicasting_or_not = flat_cases(PlainDraw(0), FLAT_KERNELS[kernel], back_end)
    assert len(multicasting_or_not) == 2
    for case in multicasting_or_not:
        run_apart(case, back_end)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_kernel(back_end, family):
    run_apart(other_case(PlainDraw(0), family), back_end)


def test_families_reach_the_kernels_that_they_are_for(gpu_back_end):
    run_apart(other_case(PlainDraw(0), "unquantized"), gpu_back_end)
    assert planner.kernels()[planner.last_plan().kernel].layout == "quantizing"
    run_apart(other_case(PlainDraw(0), "split_batches"), gpu_back_end)
    assert planner.last_plan().k_splits > 1
