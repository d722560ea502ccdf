"""The products of DeepGEMM's first releases, under their names of that time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octile._operands import BLOCK, ceil_div
from octile.compat.deep_gemm._arguments import Pair, require_pair
from octile.compat.deep_gemm._dense import Dense
from octile.compat.deep_gemm._k_grouped import KGrouped
from octile.compat.deep_gemm._m_grouped import nt_contiguous, nt_masked
from octile.compat.deep_gemm._serving import serving

_DENSE, _K_GROUPED = Dense("nt"), KGrouped("nt")


@serving
def gemm_fp8_fp8_bf16_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    _DENSE.product(lhs, rhs, out)


@serving
def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Pair, rhs: Pair, out: Tensor, m_indices: Tensor
) -> None:
    nt_contiguous(lhs, rhs, out, m_indices)


@serving
def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Pair, rhs: Pair, out: Tensor, masked_m: Tensor, expected_m: int
) -> None:
    nt_masked(lhs, rhs, out, masked_m, expected_m)


def _with_scales_by_row(name: str, operand: Pair) -> Pair:
    data, scales = require_pair(name, operand)
    if data.ndim == 2 and scales.shape == (ceil_div(data.shape[1], BLOCK), data.shape[0]):
        return data, scales.T
    return data, scales


@serving
def wgrad_gemm_fp8_fp8_fp32_nt(lhs: Pair, rhs: Pair, out: Tensor) -> None:
    """`out += lhs @ rhs.T`. Scales are `[blocks, rows]` or, if not square, `[rows, blocks]`."""
    a, b = _with_scales_by_row("lhs", lhs), _with_scales_by_row("rhs", rhs)
    _DENSE.product(a, b, out, out, (1, 1, BLOCK))


def _with_scales_transposed(name: str, operand: Pair) -> Pair:
    data, scales = require_pair(name, operand)
    return data, scales.T if scales.ndim == 2 else scales


@serving
def k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(
    lhs: Pair, rhs: Pair, out: Tensor, batch_sizes: Sequence[int]
) -> None:
    """`out[g] += lhs[g] @ rhs[g].T`, for flat data with scales `[sum of ceil(k / 128), rows]`."""
    a, b = _with_scales_transposed("lhs", lhs), _with_scales_transposed("rhs", rhs)
    lengths = torch.tensor(batch_sizes, dtype=torch.int32, device=a[0].device)
    _K_GROUPED.product(a, b, out, batch_sizes, lengths, out)
