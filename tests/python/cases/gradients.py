"""Cases of the steps of a backward pass."""

import torch

import octile
import oracle
from cases import operands
from cases.case import Case
from cases.fused import exact_rows
from cases.memory import Memory
from cases.operands import PLAIN_DTYPES, quantized, quantized_output
from cases.quantizers import group_ends, padded_groups
from support import BILINEAR, SQUARED_RELU


def _layout(draw, sizes):
    """`sizes` are the groups', or the number of rows if there are no groups."""
    return (sizes, None) if isinstance(sizes, int) else group_ends(draw, sizes)


def _is_wanted(draw):
    return not draw.chance(0.25)


def _transposed(draw, memory, values, ends, rule):
    padded = padded_groups(values, ends)
    return quantized_output(memory, quantized(padded.T, rule)) if _is_wanted(draw) else None


def _gradient_outputs(draw, memory, grad, ends, rule):
    """It fills `grad`'s unused rows with NaN."""
    transposed, direct, sums = _transposed(draw, memory, grad, ends, rule), None, None
    if _is_wanted(draw):
        direct = quantized_output(memory, quantized(grad, rule))
    if _is_wanted(draw):
        exact = grad.double().sum(0)
        if ends is not None:
            exact = exact.new_zeros(len(ends), grad.shape[1])
            for group, span in enumerate(operands.spans(ends.tolist(), len(grad))):
                exact[group] = grad[span].double().sum(0)
        sums = memory.output(exact, draw.pick(*PLAIN_DTYPES[::-1]))
    return direct, transposed, sums


def gradient(draw, sizes, k, dtype):
    memory, rule = Memory(draw), operands.scale_rule(draw)
    rows, ends = _layout(draw, sizes)
    grad = exact_rows(draw, dtype, (rows, k))
    out = _gradient_outputs(draw, memory, grad, ends, rule)
    return Case(
        memory,
        octile.quantize_gradient,
        grad=memory.input(grad),
        offsets=operands.optional_input(memory, ends),
        out=out,
        **rule,
        **operands.launch_options(draw),
    )


def gate(draw, sizes, least_columns, dtype):
    memory, rule = Memory(draw), operands.scale_rule(draw)
    (rows, ends), blocks = _layout(draw, sizes), oracle.blocks(least_columns)
    chosen = draw.pick(BILINEAR, BILINEAR, SQUARED_RELU)._replace(limit=draw.pick(None, 2.0))
    grad = exact_rows(draw, dtype, (rows, blocks * 128))
    x = exact_rows(draw, dtype, (rows, blocks * (128 if chosen.activation == "relu2" else 256)))
    weights = None if draw.chance(0.3) else draw.integers(-3, 3, rows) / 2
    x_grad, activation, dots = oracle.gate_gradients(grad, x, chosen, weights)
    x_grad, activation = x_grad.to(dtype), activation.to(dtype)
    out = (
        _gradient_outputs(draw, memory, x_grad, ends, rule),
        _transposed(draw, memory, activation, ends, rule),
    )
    for values in (grad, x, dots):
        padded_groups(values, ends)
    return Case(
        memory,
        octile.gate_backward,
        grad=memory.input(grad),
        x=memory.input(x),
        gate=chosen,
        offsets=operands.optional_input(memory, ends),
        row_weights=operands.optional_input(memory, weights),
        out=(*out, memory.output(dots, torch.float32) if _is_wanted(draw) else None),
        **rule,
        **operands.launch_options(draw),
    )
