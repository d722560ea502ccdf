"""The products of DeepGEMM's first releases, under their names of that time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octile._operands import BLOCK, ceil_div
from octile.compat.deep_gemm._arguments import Pair, scaled
from octile.compat.deep_gemm._dense import fp8_gemm_nt
from octile.compat.deep_gemm._k_grouped import k_grouped_fp8_gemm_nt_contiguous
from octile.compat.deep_gemm._m_grouped import (
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)


def gemm_fp8_fp8_bf16_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Pair, rhs: Pair, out: Tensor, m_indices: Tensor
) -> None:
    m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Pair, rhs: Pair, out: Tensor, masked_m: Tensor, expected_m: int
) -> None:
    m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)


def _with_scales_by_row(name: str, operand: Pair) -> Pair:
    data, scales = scaled("wgrad_gemm_fp8_fp8_fp32_nt", name, operand)
    if data.ndim == 2 and scales.shape == (ceil_div(data.shape[1], BLOCK), data.shape[0]):
        return data, scales.T
    return data, scales


def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    """`out += lhs @ rhs.T`. Scales are `[blocks, rows]` or, if not square, `[rows, blocks]`."""
    a, b = _with_scales_by_row("lhs", lhs), _with_scales_by_row("rhs", rhs)
    fp8_gemm_nt(a, b, out, out, (1, 1, BLOCK))


def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(
    lhs: Pair, rhs: Pair, out: Tensor, batch_sizes: Sequence[int]
) -> None:
    """`out[g] += lhs[g] @ rhs[g].T`, for flat data with scales `[sum of ceil(k / 128), rows]`."""
    call = "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt"
    (a, a_scales), (b, b_scales) = scaled(call, "lhs", lhs), scaled(call, "rhs", rhs)
    lengths = torch.tensor(batch_sizes, dtype=torch.int32, device=a.device)
    k_grouped_fp8_gemm_nt_contiguous(
        (a, a_scales.t()), (b, b_scales.t()), out, batch_sizes, lengths, out
    )
