"""The other libraries' calls for a workload. Each gets its inputs in the layout it likes best."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octile._measure import glue
from octile._measure.workloads import Contender, Workload
from octile._operands import BLOCK, Quantized, ceil_div


@functools.cache
def deep_gemm() -> Any | None:
    try:
        return importlib.import_module("deep_gemm")
    except ImportError:
        return None


def _column_major(scales: Tensor) -> Tensor:
    """With each column starting on a multiple of 16 bytes."""
    *leading, rows, blocks = scales.shape
    padded = scales.new_zeros((*leading, blocks, glue.padded_rows(rows)))
    return padded.mT[..., :rows, :].copy_(scales)


def _flat_groups(operands: list[Quantized]) -> tuple[Tensor, Tensor]:
    data = torch.cat([operand.data.flatten() for operand in operands])
    return data, _column_major(torch.cat([operand.scales for operand in operands], dim=1))


def deep_gemm_call(library: Any, work: Workload) -> Callable[[int], object] | None:
    op, out, b = work.shape.op, work.out, [tuple(copy) for copy in work.weights]
    # A dense `a` is laid out so already, and the kernel in front writes to it.
    a = (work.a.data, work.a.scales if op == "dense" else _column_major(work.a.scales))
    if op == "dense":
        return lambda i: library.fp8_gemm_nt(a, b[i], out, compiled_dims="nk")
    if op == "contiguous":
        return lambda i: library.m_grouped_fp8_gemm_nt_contiguous(a, b[i], out, work.routing)
    if op == "masked":
        masked = library.fp8_m_grouped_gemm_nt_masked
        return lambda i: masked(a, b[i], out, work.routing, work.shape.m)
    if op == "batched":
        by_token = tuple(part.transpose(0, 1) for part in a)
        return lambda i: library.fp8_einsum("bhr,hdr->bhd", by_token, b[i], out.transpose(0, 1))
    if op == "wgrad":
        return lambda i: library.fp8_gemm_nt(
            a, b[i], out, c=out, recipe=(1, 1, BLOCK), compiled_dims="mn"
        )
    if op == "k_grouped":
        left, right = (_flat_groups(list(side)) for side in zip(*work.operands(), strict=True))
        rights = [(right[0].clone(), right[1]) for _ in b]
        ks = [ceil_div(size, BLOCK) * BLOCK for size in work.sizes]
        ks_on_device = torch.tensor(ks, dtype=torch.int32, device=out.device)
        grouped = library.k_grouped_fp8_gemm_nt_contiguous
        return lambda i: grouped(left, rights[i], out, ks, ks_on_device, out)
    return None


def _deep_gemm_contenders(work: Workload) -> dict[str, Contender]:
    library = deep_gemm()
    call = library and deep_gemm_call(library, work)
    if library is None or call is None:
        return {}

    def run(pdl: bool, copy: int) -> None:
        library.set_pdl(pdl)
        call(copy)

    return {
        "deepgemm": work.contender(functools.partial(run, False)),
        "deepgemm_pdl": work.contender(functools.partial(run, True)),
    }


def _cublas_loop(work: Workload) -> Contender:
    factor, one = work.a.scales[0, 0, 0], work.weights[0].scales[0, 0, 0]

    def run(copy: int) -> None:
        for a, b, out in zip(work.a.data, work.weights[copy].data, work.out, strict=True):
            torch._scaled_mm(a, b.T, factor, one, out_dtype=out.dtype, out=out)

    return work.contender(run)


def _cublas_block_scaled(work: Workload) -> Contender:
    _, _, m, n, k = work.shape
    rows = glue.padded_rows(m)  # it takes nothing else
    a, a_scales = work.padded_a or glue.new_quantized(rows, k, work.out.device)
    if work.padded_a is None:
        a[:m], a_scales[:m] = work.a
    out = work.out if rows == m else work.out.new_empty((rows, n))

    def run(copy: int) -> None:
        b, b_scales = work.weights[copy]
        torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=out.dtype, out=out)

    return Contender(run, lambda: [out[:m]])


def contenders(work: Workload) -> dict[str, Contender]:
    if not work.out.is_cuda:
        return {}
    found = _deep_gemm_contenders(work)
    if work.shape.op == "list":
        found["cublas"] = _cublas_loop(work)
    elif work.shape.op in ("dense", "wgrad") and work.shape.k % (4 * BLOCK) == 0:
        found["cublas"] = _cublas_block_scaled(work)
    return found
