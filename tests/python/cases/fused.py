"""Cases of the steps that are fused with a quantization."""

import octile
import oracle
from cases import operands
from cases.case import Case
from cases.memory import Memory
from cases.operands import quantized, quantized_output
from support import BILINEAR, SQUARED_RELU


def exact_rows(draw, dtype, shape):
    """Small integers times a power of two for each row, whose squares add up exactly."""
    return (draw.integers(-3, 3, *shape) * draw.scales(*shape[:-1], 1)).to(dtype)


def _quantized_output(memory, exact, rule):
    return quantized_output(memory, [part[0] for part in quantized(exact[None], rule)])


def rms_norm(draw, shape, dtype, adds):
    memory, rule, eps = Memory(draw), operands.scale_rule(draw), draw.pick(1e-6, 0.5)
    total, weight = exact_rows(draw, dtype, shape), draw.normal(shape[-1]).to(dtype)
    pair = _quantized_output(memory, oracle.rms_norm(total, weight, eps), rule)
    if adds:
        old, is_in_place = exact_rows(draw, dtype, shape), draw.chance(0.4)
        written = memory.output(total, dtype, old if is_in_place else None)
        residual = written if is_in_place else memory.input(old)
        tensors = {"x": memory.input(total - old), "residual": residual, "out": (pair, written)}
    else:
        tensors = {"x": memory.input(total), "out": pair}
    return Case(
        memory,
        octile.add_rms_norm_quantize if adds else octile.rms_norm_quantize,
        **tensors,
        weight=memory.input(weight),
        eps=eps,
        **rule,
        **operands.launch_options(draw),
    )


def gate(draw, shape, dtype):
    memory, rule = Memory(draw), operands.scale_rule(draw)
    chosen = draw.pick(BILINEAR, SQUARED_RELU)
    x = exact_rows(draw, dtype, (*shape[:-1], shape[-1] * (2 if chosen is BILINEAR else 1)))
    return Case(
        memory,
        octile.gate_quantize,
        x=memory.input(x),
        gate=chosen,
        out=_quantized_output(memory, oracle.gated(x.double(), chosen), rule),
        **rule,
        **operands.launch_options(draw),
    )
