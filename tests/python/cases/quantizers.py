"""Cases of the quantizers."""

import itertools

import torch

import octile
import oracle
from cases import operands
from cases.case import Case
from cases.memory import Memory
from cases.operands import PLAIN_DTYPES, quantized, quantized_output


def real_values(draw, dtype, *shape):
    """Rows of very different sizes, some of them zero."""
    sizes = (draw.normal(*shape[:-1], 1) * 2).clamp(max=8).exp()
    return (draw.normal(*shape) * sizes * (sizes > 0.02)).to(dtype)


def quantize(draw, shape, dtype, block_rows):
    memory, rule = Memory(draw), operands.scale_rule(draw)
    x = real_values(draw, dtype, *shape)
    return Case(
        memory,
        octile.quantize,
        x=memory.input(x),
        block=(block_rows, 128),
        out=quantized_output(memory, quantized(x, rule, block_rows)),
        **rule,
        **operands.launch_options(draw),
    )


def quantize_counts(draw, groups, rows, k, dtype):
    memory, rule = Memory(draw), operands.scale_rule(draw)
    counts = operands.spoiled(draw, [draw.between(0, rows) for _ in range(groups)], rows + 1)
    counts = torch.tensor(counts, dtype=torch.int32)
    x = real_values(draw, dtype, groups, rows, k)
    x[torch.arange(rows) >= counts[:, None]] = torch.nan
    return Case(
        memory,
        octile.quantize,
        x=memory.input(x),
        counts=memory.input(counts),
        out=quantized_output(memory, quantized(x, rule)),
        **rule,
        **operands.launch_options(draw),
    )


def _transposing_case(draw, x, to_transpose, block_rows, ends):
    memory, rule = Memory(draw), operands.scale_rule(draw)
    is_alone = draw.chance(0.4)
    source = memory.input(x)
    out = quantized_output(memory, quantized(to_transpose.mT, rule, block_rows))
    return Case(
        memory,
        octile.quantize_transposed if is_alone else octile.quantize_with_transpose,
        x=source,
        block=(block_rows, 128),
        out=out if is_alone else (quantized_output(memory, quantized(x, rule, block_rows)), out),
        offsets=operands.optional_input(memory, ends),
        **rule,
        **operands.launch_options(draw),
    )


def transpose(draw, shape, dtype):
    x = real_values(draw, dtype, *shape)
    return _transposing_case(draw, x, x, draw.pick(1, 1, 128), None)


def group_ends(draw, sizes):
    """The number of rows, of which the last may be in no group, and the groups' end rows."""
    rows = sum(sizes) + draw.pick(0, 3)
    ends = operands.spoiled(draw, list(itertools.accumulate(sizes)), rows + 1)
    return rows, torch.tensor(ends, dtype=torch.int32)


def padded_groups(x, ends):
    """Each group from the start of a block, and NaN after the last. So are `x`'s unused rows."""
    if ends is None:
        return x
    rows, k = x.shape
    padded = x.new_full(((rows + 127 * min(len(ends), rows)) // 128 * 128, k), torch.nan)
    used, start = 0, 0
    for span in operands.spans(ends.tolist(), rows):
        group, used = x[span], span.stop
        end = start + oracle.blocks(len(group)) * 128
        padded[start:end] = 0
        padded[start : start + len(group)] = group
        start = end
    x[used:] = torch.nan
    return padded


def transpose_groups(draw, sizes, k, dtype):
    rows, ends = group_ends(draw, sizes)
    x = real_values(draw, dtype, rows, k)
    return _transposing_case(draw, x, padded_groups(x, ends), 1, ends)


def transpose_gathered(draw, sizes, tokens, k, dtype):
    memory, rule = Memory(draw), operands.scale_rule(draw)
    rows, ends = group_ends(draw, sizes)
    ends, block_rows = draw.pick((ends, 1), (ends, 1), (None, 1), (None, 128))
    x = real_values(draw, dtype, tokens, k)
    gather = operands.spoiled(draw, [draw.between(-1, tokens) for _ in range(rows)])
    gather = torch.tensor(gather, dtype=torch.int32)
    inside = torch.where((gather >= 0) & (gather < tokens), gather, tokens)
    chosen = torch.cat([x, x.new_zeros(1, k)])[inside]
    return Case(
        memory,
        octile.quantize_transposed,
        x=memory.input(x),
        block=(block_rows, 128),
        out=quantized_output(memory, quantized(padded_groups(chosen, ends).T, rule, block_rows)),
        offsets=operands.optional_input(memory, ends),
        gather=memory.input(gather),
        **rule,
        **operands.launch_options(draw),
    )


def dequantize(draw, shape):
    memory, x = Memory(draw), operands.operand(draw, *shape)
    return Case(
        memory,
        octile.dequantize,
        x=operands.place_operand(draw, memory, x),
        out=memory.output(oracle.values(x), draw.pick(*PLAIN_DTYPES)),
        **operands.launch_options(draw),
    )
