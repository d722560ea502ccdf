"""FlagGems' block-scaled product."""

import torch
from torch import Tensor

from octile._ops.gemm import gemm

__all__ = ["fp8_matmul"]


def fp8_matmul(
    a: Tensor, a_s: Tensor, b: Tensor, b_s: Tensor, scale_dtype: torch.dtype = torch.float32
) -> Tensor:
    """Returns bfloat16 `a @ b.T`, for `a` `[..., K]` with 1x128 scales and `b` `[N, K]` with
    128x128 scales.

    Scales are read in the type they have. Only uint8 ones need `scale_dtype`, to say that they are
    the bytes of float8_e8m0fnu values.
    """
    if scale_dtype not in (torch.float32, torch.float8_e8m0fnu):
        raise ValueError(
            f"fp8_matmul: scale_dtype is {scale_dtype}; it must be float32 or float8_e8m0fnu"
        )
    if scale_dtype == torch.float8_e8m0fnu:
        a_s, b_s = (s.view(scale_dtype) if s.dtype == torch.uint8 else s for s in (a_s, b_s))
    if a_s.ndim == 2 and a.ndim != 2 and a_s.shape[0] == a.shape[:-1].numel():
        a_s = a_s.reshape(*a.shape[:-1], a_s.shape[1])
    return gemm((a, a_s), (b, b_s))
