"""Operands in DeepGEMM's layouts, and a call of each of its products."""

import torch

from octile.compat import deep_gemm
from oracle import E4M3, grouped_product, product
from support import int32, integers, per_block, per_row


def flipped(operand):
    return tuple(part.mT.contiguous() for part in operand)


def contiguous_case(alignment):
    """Groups of 5, 0 and 70 rows, and then 9 rows past the last group's padding."""
    ids = [0] * 5 + [-1] * (-5 % alignment) + [2] * 70
    ends = int32([5, 5 + -5 % alignment, len(ids)])
    ids = int32(ids + [-1] * (-len(ids) % alignment + 9))
    a, b = per_row(len(ids), 256), per_block(3, 40, 256)
    return a, b, ids, ends, grouped_product(a, b, ids)


def k_groups(ks):
    a, b = [per_row(24, k) for k in ks], [per_row(40, k) for k in ks]
    return a, b, torch.stack([product(*pair) for pair in zip(a, b, strict=True)])


def flat(groups):
    data = torch.cat([data.float().flatten() for data, _ in groups]).to(E4M3)
    return data, torch.cat([scales for _, scales in groups], 1)


def flat_with_scales_by_block(groups):
    data, scales = flat(groups)
    return data, scales.T.contiguous()


def stacked(groups, alignment=1):
    pad = torch.nn.functional.pad
    data = [pad(data.float(), (0, -data.shape[1] % alignment)) for data, _ in groups]
    return flipped((torch.cat(data, 1).to(E4M3), flat(groups)[1]))


def zeros(*shape):
    return torch.zeros(shape)


def dense(m):
    return per_row(m, 256), per_block(40, 256), zeros(m, 40)


def transposed(m):
    a, b, d = dense(m)
    return flipped(a), flipped(b), d


def with_e8m0_scales(m):
    *operands, d = dense(m)
    return *((data, scales.to(torch.float8_e8m0fnu)) for data, scales in operands), d


def contiguous(m):
    return per_row(m, 256), per_block(3, 40, 256), zeros(m, 40), int32([2] * m)


def masked(m):
    return per_row(3, m, 256), per_block(3, 40, 256), zeros(3, m, 40), int32([m, 0, 1])


def over_k(m, arrange, ks):
    a, b = ([per_row(rows, k) for k in ks] for rows in (m, 40))
    return arrange(a), arrange(b), zeros(len(ks), m, 40), int32(ks)


def over_k_by_ends(m):
    return *over_k(m, lambda groups: stacked(groups, 128), [100, 129])[:3], int32([100, 257])


# For each case: a function of (a, b, d, ...), and its arguments for m rows. All are tensors.
PRODUCTS = {
    "dense": (deep_gemm.fp8_gemm_nt, dense),
    "e8m0 scales": (deep_gemm.fp8_gemm_nt, with_e8m0_scales),
    "c apart": (
        lambda a, b, d, c: deep_gemm.fp8_gemm_nt(a, b, d, c, (1, 128, 128), alpha=0.5),
        lambda m: (*dense(m), integers(m, 40, dtype=torch.float32)),
    ),
    "transposed": (
        lambda a, b, d: deep_gemm.fp8_gemm_tn(
            a, b, d, c=d, recipe_a=[1, 128], epilogue=deep_gemm.epilogue.Alpha(2)
        ),
        transposed,
    ),
    "skip_head_mid": (
        lambda a, b, d: deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d, (8, 4, 12)),
        lambda m: (*dense(m)[:2], zeros(m, 48)),
    ),
    "einsum": (
        lambda a, b, d: deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, d),
        lambda m: (per_row(m, 3, 256), per_block(3, 40, 256), zeros(m, 3, 40)),
    ),
    "contiguous": (deep_gemm.m_grouped_fp8_gemm_nt_contiguous, contiguous),
    "contiguous by ends": (
        lambda *tensors: deep_gemm.m_grouped_fp8_gemm_nn_contiguous(*tensors, use_psum_layout=True),
        lambda m: (per_row(m, 256), flipped(per_block(3, 40, 256)), zeros(m, 40), int32([0, 0, m])),
    ),
    "masked": (
        lambda a, b, d, counts: deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, counts, d.shape[1]),
        masked,
    ),
    "flat over K": (
        lambda a, b, d, ks: deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d, [256, 100], ks, d),
        lambda m: over_k(m, flat, [256, 100]),
    ),
    "ragged over K": (
        lambda a, b, d, ks: deep_gemm.k_grouped_fp8_gemm_tn_contiguous(a, b, d, [100, 256], ks),
        lambda m: over_k(m, stacked, [100, 256]),
    ),
    "over K by ends": (
        lambda a, b, d, ends: deep_gemm.k_grouped_fp8_gemm_tn_contiguous(
            a, b, d, None, ends, use_psum_layout=True
        ),
        over_k_by_ends,
    ),
    "earlier dense": (deep_gemm.gemm_fp8_fp8_bf16_nt, dense),
    "earlier wgrad": (
        deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt,
        lambda m: (per_row(m, 256), per_row(40, 256), zeros(m, 40)),
    ),
    "earlier over K": (
        lambda a, b, d: deep_gemm.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(a, b, d, [256, 100]),
        lambda m: over_k(m, flat_with_scales_by_block, [256, 100])[:3],
    ),
}
