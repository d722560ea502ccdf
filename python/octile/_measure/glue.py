"""The small fused kernels that an engine puts between its products, in Triton.

They stand for another library's, so they share no code with Octile's. Their inputs are BF16 rows,
and their quantized outputs come from `new_quantized`. With `dependent`, a kernel may start before
the previous one ends, and lets the next one start as soon as its own inputs are ready.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from octile._operands import BLOCK, Quantized, ceil_div
from octile._runtime.text import first_line

EPS = 1e-6
MOST_ROWS = 65535  # a grid's height
MOST_NORMED_COLUMNS = 65536  # one program holds a row in its registers
# With four warps, each thread then stores 16 bytes of e4m3.
_GROUPS_IN_A_PIECE = 16


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("octile._measure.triton_kernels")


@functools.cache
def obstacle(device: torch.device) -> str:
    """Why these kernels cannot run on the device, or nothing if they can."""
    if device.type != "cuda":
        return "Triton's kernels need a GPU"
    x = torch.zeros((1, BLOCK), dtype=torch.bfloat16, device=device)
    try:
        quantize(x, new_quantized(1, BLOCK, device), dependent=True)
    except Exception as error:  # it may be absent, too old, or without a C compiler
        return f"Triton cannot be used ({first_line(error)})"
    return ""


def padded_rows(rows: int) -> int:
    """So that each column of scales starts on a multiple of 16 bytes."""
    return ceil_div(rows, 4) * 4


def new_quantized(rows: int, width: int, device: torch.device) -> Quantized:
    """Zeros, with the column-major scales that DeepGEMM and cuBLAS want."""
    data = torch.zeros((rows, width), dtype=torch.float8_e4m3fn, device=device)
    scales = data.new_ones((ceil_div(width, BLOCK), padded_rows(rows)), dtype=torch.float32)
    return Quantized(data, scales.T[:rows])


def _pieces(out: Tensor) -> tuple[int, int]:
    rows, width = out.shape
    return ceil_div(width, _GROUPS_IN_A_PIECE * BLOCK), rows


def _quantize(x: Tensor, out: Quantized, swiglu: bool, dependent: bool) -> None:
    _kernels().quantize[_pieces(out.data)](
        x, *out, x.stride(0), out.scales.stride(1), out.data.shape[1],
        SWIGLU=swiglu, GROUPS=_GROUPS_IN_A_PIECE, DEPENDENT=dependent,
        num_warps=4, launch_pdl=dependent,
    )  # fmt: skip


def quantize(x: Tensor, out: Quantized, dependent: bool) -> None:
    _quantize(x, out, False, dependent)


def swiglu_quantize(x: Tensor, out: Quantized, dependent: bool) -> None:
    """Each row of `x` holds its gates and then its ups."""
    _quantize(x, out, True, dependent)


def add_rms_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor, out: Quantized, total: Tensor, dependent: bool
) -> None:
    """`total` gets `x + residual`, and may be either of them. All three are contiguous."""
    rows, width = x.shape
    _kernels().add_rms_norm_quantize[(rows,)](
        x, residual, weight, total, *out, out.scales.stride(1), width, EPS,
        GROUPS=1 << (ceil_div(width, BLOCK) - 1).bit_length(), DEPENDENT=dependent,
        num_warps=8, launch_pdl=dependent,
    )  # fmt: skip


def copy(x: Tensor, out: Tensor) -> None:
    """Fills the contiguous `out` from `x`'s first columns, as an ordinary kernel."""
    _kernels().copy[_pieces(out)](
        x, out, x.stride(0), out.shape[1], GROUPS=_GROUPS_IN_A_PIECE, num_warps=4
    )
