"""Each kernel at a small size, with each tensor in its own allocation: what sanitizers watch."""

import pytest

from cases.case import run_apart
from cases.draw import PlainDraw
from cases.families import GEMM_KERNELS, OTHER_FAMILIES, gemm_cases, other_case

pytestmark = pytest.mark.sanitizer


@pytest.mark.parametrize("kernel", GEMM_KERNELS)
def test_gemm_kernel(back_end, kernel):
    for case in gemm_cases(PlainDraw(0), GEMM_KERNELS[kernel], 272, back_end)[:2]:
        run_apart(case, back_end)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_kernel(back_end, family):
    run_apart(other_case(PlainDraw(0), family), back_end)
