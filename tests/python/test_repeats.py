"""Each kernel gives the same bits a thousand times, while another stream upsets its timing."""

import pytest
import torch

from cases.draw import InexactDraw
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

ROUNDS, COPIES = 40, 25  # each round runs the call once on each copy of its memory
CALLS_PER_RIVAL = 10


def check_repeats(case, device):
    # With the higher priority, a call starts in the midst of the rival's CTAs, not after them.
    stream, rival = torch.cuda.Stream(priority=-1), torch.cuda.Stream()
    clutter = torch.zeros(2**25, device=device)
    before = case.image.to(device).view(torch.int64)
    first, copies = before.clone(), before.repeat(COPIES, 1)
    calls = [case.bound_to(copy.view(torch.uint8)) for copy in copies]
    differs = torch.zeros(ROUNDS, COPIES, dtype=torch.bool, device=device)
    with case.forcing_plan():
        case.bound_to(first.view(torch.uint8))()
        assert not torch.equal(first, before)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for outcome in differs:
                copies.copy_(before)
                for number, call in enumerate(calls):
                    if number % CALLS_PER_RIVAL == 0:
                        with torch.cuda.stream(rival):
                            clutter.add_(1)
                    call()
                torch.any(copies != first, 1, out=outcome)
    torch.cuda.synchronize()
    wrong_runs = int(differs.sum())
    assert wrong_runs == 0, f"{wrong_runs} of {differs.numel()} runs differ from the first{case}"


@pytest.mark.parametrize("kernel", GEMM_KERNELS)
def test_gemm_kernel(gpu_back_end, kernel):
    for case in gemm_cases(InexactDraw(0), GEMM_KERNELS[kernel], 1040, gpu_back_end):
        check_repeats(case, gpu_back_end)


@pytest.mark.parametrize("kernel", GATHERING_KERNELS)
def test_gathering_kernel(gpu_back_end, kernel):
    for case in gathering_cases(InexactDraw(0), GATHERING_KERNELS[kernel], 1040, gpu_back_end):
        check_repeats(case, gpu_back_end)


@pytest.mark.parametrize("kernel", FLAT_KERNELS)
def test_gemm_kernel_on_flat_groups(gpu_back_end, kernel):
    for case in flat_cases(InexactDraw(0), FLAT_KERNELS[kernel], gpu_back_end):
        check_repeats(case, gpu_back_end)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_kernel(gpu_back_end, family):
    check_repeats(other_case(InexactDraw(0), family), gpu_back_end)
