"""A small case for each compiled kernel."""

import copy
import random
from functools import partial

import torch

import octile
from cases import experts, fused, gradients, operands, products, quantizers, router
from cases.case import Case
from cases.memory import Memory
from cases.operands import PLAIN_DTYPES, to_e4m3
from cases.plans import candidate_fields
from octile._runtime import planner
from oracle import E4M3, product


def _name(value):
    return str(value).removeprefix("torch.")


GEMM_KERNELS = {
    f"{index}_{kernel.layout}_{kernel.tile_rows}x{kernel.tile_cols}": index
    for index, kernel in enumerate(planner.kernels())
    if kernel.layout != "quantizing"  # which no plan names, and the family "unquantized" runs
}


def _product_for(draw, kernel, k, block_rows):
    """Three ragged tiles each way, so that every cluster hangs over an edge."""
    m, n = 2 * kernel.tile_rows + 5, 2 * kernel.tile_cols + 64
    if kernel.layout == "short_runs":
        n -= 16
    if kernel.is_list:
        dtype = getattr(torch, kernel.operands)
        return products.product_list(draw, [(m, n, k), (m - 9, n + 8, k - 144)], dtype)
    return products.dense(draw, m, n, k, kernel.epilogue, weight_block_rows=block_rows)


def _under_each_kind_of_plan(case, kernel, memory):
    """By whether the plan multicasts, and whether it splits K."""
    fields = candidate_fields(case.bound_to(memory))
    plans = [plan for plan in map(planner.Plan._make, fields) if plan.kernel == kernel]
    random.Random(kernel).shuffle(plans)
    plans.sort(key=lambda plan: plan.output_buffer == planner.FOR_FEEDER)  # has the most barriers
    kinds = {(plan.cluster_rows * plan.cluster_cols > 1, plan.k_splits > 1): plan for plan in plans}
    cases = {kind: copy.copy(case) for kind in kinds}
    for kind, plan in kinds.items():
        cases[kind].plan = plan
    return cases


def gemm_cases(draw, kernel, k, device):
    """First two SMs take all the tiles, so that every ring wraps. Then come the plans that both
    multicast and split K, do only one of these, and do neither, as far as the kernel has them."""
    for block_rows in (1, 128):  # of the weights' scales: the finest that the kernel takes
        case = _product_for(draw, planner.kernels()[kernel], k, block_rows)
        memory = case.image.to(device, copy=True)
        if kinds := _under_each_kind_of_plan(case, kernel, memory):
            break
    case.arguments = {**case.arguments, "num_sms": 2}
    on_two_sms = _under_each_kind_of_plan(case, kernel, memory)
    return [on_two_sms[True, False], *(kinds[kind] for kind in sorted(kinds, reverse=True))]


GATHERING_KERNELS = {
    name: index for name, index in GEMM_KERNELS.items() if planner.kernels()[index].can_gather
}


def gathering_cases(draw, kernel, k, device):
    """On two SMs, so that every ring wraps, with and without multicast."""
    shape = planner.kernels()[kernel]
    sizes, n = [3 * shape.tile_rows + 5, 0, 3, shape.tile_rows], 2 * shape.tile_cols + 64
    case = products.gathering(products.grouped, draw, "offsets", sizes, n, k, shape.epilogue)
    case.arguments = {**case.arguments, "num_sms": 2}
    plan = _under_each_kind_of_plan(case, kernel, case.image.to(device, copy=True))[
        False, False
    ].plan
    cases = [copy.copy(case), copy.copy(case)]
    cases[0].plan, cases[1].plan = plan, plan._replace(cluster_rows=2, clusters=1)
    return cases


FLAT_KERNELS = {
    name: index
    for name, index in GEMM_KERNELS.items()
    if (kernel := planner.kernels()[index]).layout in ("outer", "per_row")
    and kernel.epilogue == "plain"
    and not kernel.is_list
}


def flat_cases(draw, kernel, device):
    """Groups that the kernel reads where they lie, with and without multicast."""
    shape = planner.kernels()[kernel]
    m, n = 2 * shape.tile_rows + 5, 2 * shape.tile_cols + 64
    case = products.wgrad(draw, [144, 0, 16, 256], m, n, flat=True)
    return list(_under_each_kind_of_plan(case, kernel, case.image.to(device, copy=True)).values())


def _column_major_product(draw, batches, m, n, k):
    memory = Memory(draw)
    a, b = operands.operand(draw, batches, m, k), operands.weights(draw, batches, n, k)
    placed = [(memory.column_major_input(to_e4m3(x)), memory.input(s)) for x, s in (a, b)]
    out = memory.output(product(a, b), torch.bfloat16)
    return Case(memory, octile.gemm, a=placed[0], b=placed[1], out=out)


def _unaligned_product(draw, m, n, k):
    memory, a, b = Memory(draw), operands.operand(draw, m, k), operands.weights(draw, n, k)
    placed = [(memory.contiguous_input(to_e4m3(x)), memory.input(scales)) for x, scales in (a, b)]
    out = memory.output(product(a, b), torch.bfloat16)
    return Case(memory, octile.gemm, a=placed[0], b=placed[1], out=out)


def _in_a_short_last_round(draw, k):
    """Seven jobs for five CTAs. Of the last two, one has no second half."""
    case = products.grouped(draw, "offsets", [512, 128, 100, 20], 128, k)
    kernel = next(i for name, i in GEMM_KERNELS.items() if name.endswith("per_block_128x128"))
    case.plan = planner.Plan(kernel, 1, 1, 1, 5, 3, planner.FOR_FEEDER, 1, 0, 1, 0, 0)
    return case


_SIZES = [3, 0, 70, 130, 1]

# The kernels around the GEMM, and the ways in which it reads groups: a builder and its sizes.
_OTHERS = {
    "batched": (products.batched, 3, 70, 136, 256),
    "split_batches": (products.batched, 2, 5, 136, 4096),
    "unquantized": (partial(products.dense_with, unquantized=True), 2, 200, 904),
    "residual": (partial(products.dense_with, residual=True), 300, 264, 256),
    "offsets": (products.grouped, "offsets", _SIZES * 8, 136, 256),
    "counts": (products.grouped, "counts", _SIZES, 136, 256),
    "row_runs": (products.grouped, "indices", [2100, 0, 70, 2000], 24, 128),
    "wgrad": (products.wgrad, _SIZES, 200, 136),
    "unflatten": (partial(products.wgrad, flat=True), _SIZES, 200, 136),
    "repack": (_unaligned_product, 70, 136, 200),
    "transposing_repack": (_column_major_product, 2, 48, 272, 203),
    "short_list_setup": (products.product_list, [(5, 40, 128), (70, 8, 256)]),
    "long_list_setup": (products.product_list, [(5, 40, 128)] * 17),
    "quantize_counts": (quantizers.quantize_counts, 3, 130, 200, torch.bfloat16),
    **{f"quantize_rows_{_name(t)}": (quantizers.quantize, (5, 392), t, 1) for t in PLAIN_DTYPES},
    "quantize_128x128": (quantizers.quantize, (130, 392), torch.bfloat16, 128),
    "quantize_groups": (quantizers.transpose_groups, _SIZES, 200, torch.bfloat16),
    **{f"quantize_{_name(t)}": (quantizers.transpose, (130, 392), t) for t in PLAIN_DTYPES},
    **{
        f"quantize_gathered_{_name(t)}": (quantizers.transpose_gathered, _SIZES, 50, 200, t)
        for t in PLAIN_DTYPES
    },
    "column_sums": (gradients.gradient, 2200, 136, torch.bfloat16),
    "column_sums_of_groups": (gradients.gradient, _SIZES * 8, 136, torch.float16),
    "gate_backward": (gradients.gate, 300, 256, torch.bfloat16),
    "gate_backward_float32": (gradients.gate, _SIZES, 256, torch.float32),
    # More blocks than CTAs, so that each CTA uses its shared memory again.
    "gate_backward_many_groups": (gradients.gate, [1, 2, 0, 9] * 100, 256, torch.bfloat16),
    "dequantize": (quantizers.dequantize, (130, 392)),
    **{f"rms_norm_{_name(t)}": (fused.rms_norm, (3, 17000), t, True) for t in PLAIN_DTYPES},
    **{f"gate_{_name(t)}": (fused.gate, (5, 392), t) for t in PLAIN_DTYPES},
    "ragged_rms_norm": (fused.rms_norm, (3, 17001), torch.bfloat16, True),
    "ragged_gate": (fused.gate, (5, 391), torch.bfloat16),
    "route_tokens": (experts.route, 20, 4, 40, 392, torch.bfloat16),
    "sort_by_expert": (experts.route, 300, 8, 40, 136, E4M3),
    **{f"combine_{_name(t)}": (experts.combine, 20, 11, 50, 392, t) for t in PLAIN_DTYPES},
    "combine_residual": (
        partial(experts.with_residual, "apart", experts.combine),
        20,
        11,
        50,
        389,
        torch.bfloat16,
    ),
    **{
        f"choose_{8 * size}": (router.choose, 5, 8, 8, size, "sigmoid", True, 1)
        for size in (5, 15, 31, 63, 127, 255)
    },
    "choose_softmax": (router.choose, 5, 40, 1, 100, "softmax"),
    "sort_for_gathering": (experts.sort, 700, 8, 300),
    "moe": (experts.layer, 40, 4, 6, 256, 192, torch.bfloat16),
    "moe_gathering": (experts.layer, 140, 4, 6, 256, 192, torch.bfloat16),
    "moe_one_token": (experts.layer, 1, 9, 6, 2064, 192, torch.bfloat16),
    "moe_few_tokens": (experts.layer, 4, 8, 3, 1040, 1168, E4M3),
    "halved_tiles": (_in_a_short_last_round, 272),
}
OTHER_FAMILIES = list(_OTHERS)


def other_case(draw, family):
    build, *sizes = _OTHERS[family]
    return build(draw, *sizes)
