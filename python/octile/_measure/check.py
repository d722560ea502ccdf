"""Checks a contender's answer, element by element, before it is timed."""

import torch
from torch import Tensor

from octile._measure.workloads import Contender, Workload
from octile._operands import BLOCK, Quantized


def values(operand: Quantized) -> Tensor:
    rows, k = operand.data.shape
    scales = operand.scales
    if scales.numel() != 1:
        if len(scales) != rows:
            scales = scales.repeat_interleave(BLOCK, 0)[:rows]
        scales = scales.repeat_interleave(BLOCK, 1)[:, :k]
    return operand.data.float() * scales


def expected_results(work: Workload) -> list[Tensor]:
    return [work.finish(values(a) @ values(b).T) for a, b in work.operands()]


def is_right(contender: Contender, work: Workload, expected: list[Tensor]) -> bool:
    accumulates = work.out.dtype == torch.float32
    work.out.fill_(0 if accumulates else torch.nan)
    contender.run(0)
    right = torch.ones((), dtype=torch.bool, device=work.out.device)
    for result, answer in zip(contender.results(), expected, strict=True):
        # One rounding to the output type, and the tensor cores' error on a typical sum.
        allowed = answer.abs() * torch.finfo(work.out.dtype).eps + answer.abs().mean() * 0.01
        right &= ((result.float() - answer).abs() <= allowed).all()
    return bool(right)
