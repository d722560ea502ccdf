"""Operands and options, as all the products draw them."""

import numpy as np
import torch

import oracle
from oracle import E4M3, blocks
from support import BILINEAR, SQUARED_RELU

# For each, a gate under which it has exact results.
UNGATED_EPILOGUES = {"plain": None, "relu2": SQUARED_RELU}
ACTIVATING = ["gated", *(name for name in UNGATED_EPILOGUES if name != "plain")]
PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
BAD_IDS = (-1, -7, 2**31 - 1, -(2**31))
_E4M3_BYTES = torch.arange(-3, 4).to(E4M3).view(torch.uint8).numpy()
_E4M3_NAN = 0x7F


def operand(draw, *shape, usual_block_rows=1):
    """Small integers, and scales of any kind."""
    *leading, rows, k = shape
    block_rows = draw.option("block_rows", usual_block_rows)
    usual = (rows if block_rows == 1 else blocks(rows), blocks(k))
    kinds = [(rows, blocks(k)), (blocks(rows), blocks(k)), (rows, 1), (1, blocks(k)), (), None]
    kind = draw.pick(*kinds) if draw.chance(0.4) else usual
    data = draw.integers(-3, 3, *shape)
    if leading and draw.chance(0.05):
        data = data[:1].expand(shape)
    if not kind:
        return data, None if kind is None else draw.scales(1)[0]
    scales = draw.scales(*([1] * len(leading) if draw.chance(0.1) else leading), *kind)
    if draw.option("expanded_scales", draw.chance(0.05)):
        scales = scales[..., :1].expand_as(scales)
    return data, scales


def weights(draw, *shape):
    return operand(draw, *shape, usual_block_rows=128)


def activated_weights(draw, epilogue, *shape, usual_block_rows=128):
    """For `[..., N, K]` outputs' worth: the weights, the same for the oracle, and the gate."""
    *leading, n, k = shape
    if epilogue != "gated":
        pair = operand(draw, *shape, usual_block_rows=usual_block_rows)
        return pair, pair, UNGATED_EPILOGUES[epilogue]
    pair = operand(draw, *leading, 2 * n, k, usual_block_rows=usual_block_rows)
    if usual_block_rows == 1 or not draw.chance(0.3):
        return pair, pair, BILINEAR
    halves = [draw.scales(*leading, blocks(n), blocks(k)) for _ in range(2)]
    by_row = torch.cat([half.repeat_interleave(128, -2)[..., :n, :] for half in halves], -2)
    gate = BILINEAR._replace(quantized_apart=True)
    return (pair[0], torch.cat(halves, -2)), (pair[0], by_row), gate


def to_e4m3(integers):
    """Several times faster than torch's conversion."""
    is_expanded = integers.stride(0) == 0
    distinct = integers[:1] if is_expanded else integers
    data = torch.from_numpy(np.take(_E4M3_BYTES, distinct.numpy() + 3)).view(E4M3)
    return data.expand(integers.shape)


def place_operand(draw, memory, pair, unused=None):
    """`unused` marks the rows that no result may depend on. They are filled with garbage."""
    data, scales = to_e4m3(pair[0]), pair[1]
    if unused is not None:
        data = data.view(torch.uint8).masked_fill(unused[..., None], _E4M3_NAN).view(E4M3)
        if scales is not None and scales.shape[:-1] == unused.shape:
            garbage = draw.option("garbage", draw.pick(torch.nan, torch.inf, -1.0))
            scales = scales.masked_fill(unused[..., None], garbage)
    if scales is None:
        return memory.input(data), None
    if draw.option("e8m0", draw.chance(0.15)):
        scales = scales.to(torch.float8_e8m0fnu)
    return memory.input(data), memory.input(scales)


def bias(draw, groups, n):
    """For each group if `groups` is not None, or for all, or none."""
    if not draw.chance(0.3):
        return None
    shape = (n,) if groups is None or draw.chance(0.3) else (groups, n)
    return draw.integers(-3, 3, *shape).to(draw.pick(*PLAIN_DTYPES))


def optional_input(memory, values):
    return None if values is None else memory.input(values)


def scale_rule(draw):
    return {"amax_floor": draw.pick(1e-4, 1e-4, 0.0, 900.0), "power_of_two": draw.chance(0.3)}


def quantized(x, rule, block_rows=1):
    """The oracle's answer in FP32. A NaN in `x` marks a row that is not to be written."""
    data, scales = oracle.quantize(x, block_rows, rule["amax_floor"], rule["power_of_two"])
    return data.float(), scales.masked_fill(x[..., ::block_rows, ::128].isnan(), torch.nan)


def quantized_output(memory, pair):
    return memory.output(pair[0], E4M3), memory.output(pair[1], torch.float32)


def spoiled(draw, routing, *also_bad):
    """The list of routing values, of which one may have gone bad."""
    bad = draw.option("bad_value", draw.pick(*BAD_IDS, *also_bad) if draw.chance(0.15) else None)
    if bad is not None and routing:
        routing[draw.between(0, len(routing) - 1)] = bad
    return routing


def spans(ends, limit, alignment=1):
    """The rows that end offsets stand for, whatever their values."""
    passed = 0
    for end in ends:
        begin = -(-passed // alignment) * alignment
        passed = max(passed, min(end, limit))
        yield slice(begin, max(begin, passed))


def launch_options(draw):
    return {"pdl": not draw.chance(0.2)}


def sm_options(draw):
    num_sms = draw.pick(1, 2, 3, 111, 131, draw.between(4, 140)) if draw.chance(0.3) else None
    return {"num_sms": draw.option("num_sms", num_sms), **launch_options(draw)}


def execution_options(draw):
    flags = {"batch_invariant": draw.chance(0.15), "constant_weights": draw.chance(0.3)}
    return {**flags, **sm_options(draw)}
