"""Cases of gemm, grouped_gemm, grouped_wgrad and gemm_list."""

import numpy as np
import torch

import octile
import oracle
from cases import operands
from cases.case import Case
from cases.memory import Memory
from cases.operands import (
    BAD_IDS,
    activated_weights,
    operand,
    optional_input,
    place_operand,
    spans,
    spoiled,
    weights,
)
from oracle import E4M3, blocks
from support import OUTPUT_DTYPES


def _scaled(draw, memory, result):
    """The result under a drawn out_scale, and that argument."""
    if not draw.chance(0.3):
        return result, None
    factor = draw.pick(0.5, -2.0, 2.0**-7)
    return result * factor, memory.input(torch.tensor([factor])) if draw.chance(0.5) else factor


def _accumulates(draw):
    return draw.option("accumulate", draw.chance(0.3))


def _output(draw, memory, result, dtype, accumulate):
    if not accumulate:
        return memory.output(result, dtype)
    old = draw.integers(-3, 3, *result.shape).float() * 16
    return memory.output(result + old, dtype, old)


def _with_head_gaps(draw, result):
    n = result.shape[-1]
    head = n // draw.pick(*(heads for heads in range(1, 9) if n % heads == 0))
    left, gap = draw.pick(head // 2, 0, head, draw.between(0, head)), draw.pick(64, 8, 3, 0)
    heads = result.unflatten(-1, (n // head, head))
    untouched = heads.new_full((*heads.shape[:-1], gap), torch.nan)
    spread = torch.cat([heads[..., :left], untouched, heads[..., left:]], -1)
    return spread.flatten(-2), (left, gap, head - left)


def _output_with_residual(draw, memory, result, dtype):
    terms = draw.integers(-3, 3, *result.shape).float() * 16
    if dtype != E4M3 and draw.chance(0.3):
        out = memory.output(result + terms, dtype, terms)
        return {"out": out, "residual": out}
    residual = memory.input(terms.to(draw.pick(torch.bfloat16, *operands.PLAIN_DTYPES)))
    return {"out": memory.output(result + terms, dtype), "residual": residual}


def _place_tokens(draw, memory, a, unused=None):
    """The arguments for `a`. If it comes unquantized, a scale that is a power of two is exact."""
    if not draw.option("unquantized", draw.chance(0.15)):
        return {"a": place_operand(draw, memory, a, unused)}
    rows = oracle.values(a).to(draw.pick(*operands.PLAIN_DTYPES))
    if unused is not None:
        rows = rows.masked_fill(unused[..., None], torch.nan)
    return {"a": memory.input(rows), "power_of_two": True}


def _epilogue(draw, memory, sums, gate, tokens, zeroed=None, takes_residual=False):
    """The arguments that take `sums`, which have their bias, to a drawn output."""
    gated = gate is not None
    result = (oracle.gated(sums, gate) if gated else sums).float()
    result, out_scale = _scaled(draw, memory, result)
    arguments = {**tokens, "gate": gate, "out_scale": out_scale}
    accumulate = zeroed is None and _accumulates(draw)
    if zeroed is not None:
        result[zeroed] = 0
    elif gated and not accumulate and not draw.chance(0.3):
        rule = operands.scale_rule(draw)
        rule["power_of_two"] |= "power_of_two" in tokens
        out = operands.quantized_output(memory, operands.quantized(result, rule))
        return {**arguments, **rule, "out": out}
    dtype = draw.pick(*OUTPUT_DTYPES)
    if takes_residual and draw.option("residual", draw.chance(0.3)) and not accumulate:
        return {**arguments, **_output_with_residual(draw, memory, result, dtype)}
    if not gated and result.shape[-1] > 0 and draw.chance(0.1):
        result, arguments["head_splits"] = _with_head_gaps(draw, result)
    out = _output(draw, memory, result, dtype, accumulate)
    return {**arguments, "out": out, "accumulate": accumulate}


def _gemm(draw, a, weights, groups):
    b, plain_b, gate = weights
    memory, sums = Memory(draw), oracle.product(a, plain_b)
    bias = operands.bias(draw, groups, sums.shape[-1])
    if bias is not None:
        sums += bias if bias.ndim == 1 else bias[:, None]
    return Case(
        memory,
        octile.gemm,
        b=place_operand(draw, memory, b),
        bias=optional_input(memory, bias),
        **_epilogue(draw, memory, sums, gate, _place_tokens(draw, memory, a), takes_residual=True),
        **operands.execution_options(draw),
    )


def dense(draw, m, n, k, epilogue="plain", leading=(), weight_block_rows=128):
    b = activated_weights(draw, epilogue, n, k, usual_block_rows=weight_block_rows)
    return _gemm(draw, operand(draw, *leading, m, k), b, None)


def dense_with(draw, m, n, k, **choices):
    draw.fix(**choices)
    return dense(draw, m, n, k)


def batched(draw, groups, m, n, k, epilogue="plain"):
    a, b = operand(draw, groups, m, k), activated_weights(draw, epilogue, groups, n, k)
    return _gemm(draw, a, b, groups)


def _by_offsets(draw, sizes, alignment):
    ends, rows = [], 0
    for size in sizes:
        rows += -rows % alignment + size
        ends.append(rows)
    rows += draw.pick(0, 0, 5, 130)
    ends = spoiled(draw, ends, rows + 1, draw.between(0, rows))
    ids = torch.full((rows,), -1)
    for group, span in enumerate(spans(ends, rows, alignment)):
        ids[span] = group
    return ends, ids


def _by_indices(draw, sizes, alignment):
    values, in_order = [], not draw.chance(0.3)
    for group, size in enumerate(sizes):
        values += [group if in_order else draw.between(0, len(sizes) - 1)] * size
        values += [draw.pick(*BAD_IDS, len(sizes))] * (-len(values) % alignment)
    values = spoiled(draw, values, len(sizes)) + [-1] * draw.pick(0, 0, 5, 130)
    if len(values) < 100 and draw.chance(0.3):
        values = draw.shuffled(values)
    ids = torch.tensor(values, dtype=torch.int64)
    return values, torch.where((ids >= 0) & (ids < len(sizes)), ids, -1)


def _by_counts(draw, sizes, alignment):
    counts, max_m = list(sizes), max(sizes, default=0) + draw.pick(0, 0, 3, 64)
    counts = spoiled(draw, counts, max_m + 1)
    used = torch.arange(max_m) < torch.tensor(counts, dtype=torch.int64)[:, None]
    return counts, torch.where(used, torch.arange(len(sizes))[:, None], -1)


ROUTINGS = {"offsets": _by_offsets, "indices": _by_indices, "counts": _by_counts}


def _padding_after_groups(ids, alignment):
    """The unused rows that have a used one before them since the last multiple of `alignment`."""
    rows = torch.arange(ids.shape[-1])
    last_used = torch.where(ids >= 0, rows, -1).cummax(-1).values
    return (ids < 0) & (last_used >= rows // alignment * alignment)


def _gathered(draw, rows, k):
    """Stored tokens, an index for each row, and the operand that the product then sees."""
    count = draw.pick(rows // 2 + 1, rows // 2 + 1, 2 * rows, 1, 0)
    stored = operand(draw, count, k)
    values = spoiled(draw, draw.integers(-1, count, rows, dtype=np.int32).tolist(), count)
    indices = torch.tensor(values, dtype=torch.int32)
    with_zeros = torch.nn.functional.pad(oracle.values(stored), (0, 0, 0, 1))
    seen = with_zeros[indices.masked_fill((indices < 0) | (indices >= count), count)]
    return stored, indices, (seen, None)


def gathering(build, draw, *sizes, **options):
    draw.fix(gathers=True)
    return build(draw, *sizes, **options)


def grouped(draw, routing, sizes, n, k, epilogue="plain"):
    memory, groups = Memory(draw), len(sizes)
    alignment = draw.option("alignment", draw.pick(1, 1, 1, 8, 24, 128 if groups < 10 else 2))
    values, ids = ROUTINGS[routing](draw, sizes, alignment)
    if routing != "counts" and draw.option("gathers", draw.chance(0.3)):
        stored, indices, a = _gathered(draw, len(ids), k)
        unread = ~torch.isin(torch.arange(len(stored[0])), indices[ids >= 0])
        tokens = {**_place_tokens(draw, memory, stored, unread), "gather": memory.input(indices)}
    else:
        a = operand(draw, *ids.shape, k)
        tokens = _place_tokens(draw, memory, a, ids < 0)
    b, plain_b, gate = activated_weights(draw, epilogue, groups, n, k)
    if routing == "counts":
        sums = oracle.product(a, plain_b).masked_fill(ids[..., None] < 0, torch.nan)
    else:
        sums = oracle.grouped_product(a, plain_b, ids)
    bias = operands.bias(draw, groups or None, sums.shape[-1])
    if bias is not None:
        sums += bias if bias.ndim == 1 else bias[ids]
    zeroed = _padding_after_groups(ids, alignment) if draw.chance(0.2) else None
    return Case(
        memory,
        octile.grouped_gemm,
        b=place_operand(draw, memory, b),
        bias=optional_input(memory, bias),
        **{routing: memory.input(torch.tensor(values, dtype=torch.int32))},
        alignment=alignment,
        zero_padding=zeroed is not None,
        expected_rows=draw.option("expected_rows", draw.pick(None, None, 0, 1, 40, 512)),
        **_epilogue(draw, memory, sums, gate, tokens, zeroed),
        **operands.execution_options(draw),
    )


def wgrad(draw, ks, m, n, flat=False):
    memory, columns, k = Memory(draw), [], 0
    for size in ks:
        columns.append(slice(k, k + size))
        k += blocks(size) * 128
    spare = 0 if flat else draw.pick(0, 128)

    def side(rows):
        data, scales = operand(draw, rows, k + spare)
        for span in columns:
            data[:, span.stop : blocks(span.stop) * 128] = 0
        if not flat:
            return oracle.values((data, scales)), place_operand(draw, memory, (data, scales))
        scales = draw.scales(rows, blocks(k))
        parts = torch.cat([data.new_empty(0), *(data[:, span].flatten() for span in columns)])
        return oracle.values((data, scales)), place_operand(draw, memory, (parts, scales))

    (left, a), (right, b) = side(m), side(n)
    result = torch.empty(len(ks), m, n)
    for group, span in enumerate(columns):
        result[group] = left[:, span] @ right[:, span].T
    dtype, accumulate = draw.pick(torch.float32, *OUTPUT_DTYPES), _accumulates(draw)
    ends = torch.tensor(ks, dtype=torch.int32).cumsum(0).int()
    if ks and ks[-1] == 0:
        ends[-1] = draw.pick(int(ends[-1]), 0, -7)
    return Case(
        memory,
        octile.grouped_wgrad,
        a=a,
        b=b,
        offsets=memory.input(ends),
        out=_output(draw, memory, result, dtype, accumulate),
        accumulate=accumulate,
        **operands.sm_options(draw),
    )


def product_list(draw, shapes, dtype=E4M3):
    memory, out_dtype, accumulate = Memory(draw), draw.pick(*OUTPUT_DTYPES), _accumulates(draw)
    # One problem with a scale for each weight row would rule out most kernels for all.
    has_any_scales = not draw.chance(0.6)
    lists = {name: [] for name in ("a", "b", "bias", "out_scale", "out")}
    for m, n, k in shapes:
        a, b = operand(draw, m, k), weights(draw, n, k)
        if not has_any_scales:
            b = b[0], draw.scales(blocks(n), blocks(k))
        if dtype == E4M3:
            placed = [place_operand(draw, memory, pair) for pair in (a, b)]
        else:
            a, b = (a[0], None), (b[0], None)
            placed = [memory.input(data.to(dtype)) for data, _ in (a, b)]
        bias = operands.bias(draw, None, n)
        sums = oracle.product(a, b) + (0 if bias is None else bias)
        result, out_scale = _scaled(draw, memory, sums.float())
        out = _output(draw, memory, result, out_dtype, accumulate)
        problem = (*placed, optional_input(memory, bias), out_scale, out)
        for items, item in zip(lists.values(), problem, strict=True):
            items.append(item)
    options = operands.execution_options(draw)
    return Case(memory, octile.gemm_list, **lists, accumulate=accumulate, **options)
