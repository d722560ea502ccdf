"""The other libraries' calls, each with its inputs in the layout it likes best.

Octile's DeepGEMM layer is among them, since it gets exactly the calls that DeepGEMM gets.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octile._bench import vllm_experts
from octile._bench.block import Block
from octile._bench.moe_layer import MoeLayer
from octile._bench.result import DROP_IN
from octile._measure import glue
from octile._measure.workloads import Contender, Workload
from octile._operands import BLOCK, Pair, Quantized, ceil_div
from octile.compat import _real_deep_gemm
from octile.compat import deep_gemm as layer

_Run = Callable[[int], object]
# DeepGEMM's contenders, and whether each has dependent launch.
_DEEP_GEMMS = {"deepgemm": False, "deepgemm_pdl": True}


@functools.cache
def deep_gemm() -> Any | None:
    """The real one, even where `import deep_gemm` gives Octile's layer."""
    try:
        return _real_deep_gemm.import_package(may_be_vllms=False)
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


def _dense_product(library: Any, a: Pair, b: Pair, out: Tensor) -> None:
    # DeepGEMM takes a plain tuple for a pair, and no subclass of one.
    library.fp8_gemm_nt(tuple(a), tuple(b), out, compiled_dims="nk")


def deep_gemm_call(library: Any, work: Workload) -> _Run | None:
    op, out, b = work.shape.op, work.out, [(data, scales) for data, scales in work.weights]
    # A dense `a` is laid out so already, and the kernel in front writes to it.
    a = (work.a.data, work.a.scales if op == "dense" else _column_major(work.a.scales))
    if op == "dense":
        return lambda i: _dense_product(library, a, b[i], out)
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


def _with_pdl(library: Any, pdl: bool, call: _Run) -> _Run:
    def run(copy: int) -> None:
        library.set_pdl(pdl)
        call(copy)

    return run


def _deep_gemm_contenders(work: Workload) -> dict[str, Contender]:
    library = deep_gemm()
    call = library and deep_gemm_call(library, work)
    if library is None or call is None:
        return {}
    return {
        name: work.contender(_with_pdl(library, pdl, call)) for name, pdl in _DEEP_GEMMS.items()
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
    drop_in = deep_gemm_call(layer, work)
    found = {DROP_IN: work.contender(drop_in)} if drop_in else {}
    if not work.out.is_cuda:
        return found
    found |= _deep_gemm_contenders(work)
    if work.shape.op == "list":
        found["cublas"] = _cublas_loop(work)
    elif work.shape.op in ("dense", "wgrad") and work.shape.k % (4 * BLOCK) == 0:
        found["cublas"] = _cublas_block_scaled(work)
    return found


def block_contenders(block: Block) -> dict[str, _Run]:
    """All of them need the Triton glue."""
    if glue.obstacle(block.x.device):
        return {}

    def with_glue(library: Any, dependent: bool) -> _Run:
        multiply = functools.partial(_dense_product, library)
        return functools.partial(block.run_with_glue, multiply, dependent)

    found = {DROP_IN: with_glue(layer, dependent=True)}  # which is the layer's default
    if library := deep_gemm():
        for name, pdl in _DEEP_GEMMS.items():
            found[name] = _with_pdl(library, pdl, with_glue(library, pdl))
    return found


def layer_contenders(experts: MoeLayer) -> dict[str, Callable[[int], Tensor]]:
    return vllm_experts.contenders(experts) if experts.x.is_cuda else {}
