"""Cases of moe, moe_sort, moe_route and moe_combine."""

import numpy as np
import torch

import octile
import oracle
from cases import operands
from cases.case import Case
from cases.memory import Memory
from cases.operands import PLAIN_DTYPES, optional_input, place_operand
from cases.quantizers import real_values
from oracle import E4M3, blocks


def _choices(draw, tokens, top_k, experts):
    """The ids, perhaps a map, and the local expert of each choice or -1."""
    known = experts + draw.between(0, 5) if draw.chance(0.3) else None
    most = draw.pick(1, 1, 1, 0) * (experts if known is None else known)
    ids = draw.integers(-1, most, tokens, top_k, dtype=draw.pick(np.int32, np.int64))
    values = operands.spoiled(draw, ids.flatten().tolist(), torch.iinfo(ids.dtype).min)
    ids = torch.tensor(values, dtype=ids.dtype).view(ids.shape)
    local, expert_map = ids.long(), None
    if known is not None:
        expert_map = draw.integers(-1, experts, known, dtype=np.int32)
        unknown = (local < 0) | (local >= known)
        local = torch.cat([expert_map, torch.tensor([-1])])[local.masked_fill(unknown, known)]
    return ids, expert_map, local.masked_fill((local < 0) | (local >= experts), -1)


def _combined(y, rows, weights):
    """In FP32 and in order, as promised. Weights that are powers of two make each term exact."""
    total = torch.zeros(len(rows), y.shape[1])
    for slot in range(rows.shape[1]):
        kept = (rows[:, slot] >= 0) & (rows[:, slot] < len(y))
        total[kept] += y[rows[kept, slot].long()].float() * weights[kept, slot, None].float()
    return total


def _checking(draw, ids, expert_map, experts):
    """Sometimes turns the check on, if it has nothing to find."""
    ranges = [(ids, experts)]
    if expert_map is not None:
        ranges = [(ids, len(expert_map)), (expert_map, experts)]
    is_sound = all(((values >= -1) & (values < end)).all() for values, end in ranges)
    return {"check_routing": draw.chance(0.7) and is_sound}


def _sums(draw, memory, total, dtype):
    """The arguments `out` and `residual`."""
    kind = draw.option("residual", draw.pick(None, None, "apart", "in_place"))
    if kind is None:
        return {"out": memory.output(total, dtype)}
    old = draw.normal(*total.shape).to(dtype if kind == "in_place" else draw.pick(*PLAIN_DTYPES))
    out = memory.output(total + old.float(), dtype, old if kind == "in_place" else None)
    return {"out": out, "residual": out if kind == "in_place" else memory.input(old)}


def with_residual(kind, build, draw, *sizes):
    draw.fix(residual=kind)
    return build(draw, *sizes)


def sort(draw, tokens, top_k, experts):
    memory = Memory(draw)
    ids, expert_map, local = _choices(draw, tokens, top_k, experts)
    offsets, rows = oracle.route(local, experts)
    sources = torch.full((tokens * top_k,), -1)
    sources[rows[rows >= 0]] = (rows >= 0).nonzero()[:, 0]
    return Case(
        memory,
        octile.moe_sort,
        topk_ids=memory.input(ids),
        num_experts=experts,
        out=tuple(memory.int32_output(part) for part in (offsets, rows, sources)),
        expert_map=optional_input(memory, expert_map),
        **_checking(draw, ids, expert_map, experts),
        **operands.launch_options(draw),
    )


def route(draw, tokens, top_k, experts, hidden, dtype):
    memory, rule = Memory(draw), operands.scale_rule(draw)
    ids, expert_map, local = _choices(draw, tokens, top_k, experts)
    if dtype == E4M3:
        source = draw.integers(-3, 3, tokens, hidden), draw.scales(tokens, blocks(hidden))
        x = place_operand(draw, memory, source)
    else:
        values = real_values(draw, dtype, tokens, hidden)
        source, x = operands.quantized(values, rule), memory.input(values)
    offsets, rows = oracle.route(local, experts)
    routed = [torch.full((tokens * top_k, part.shape[1]), torch.nan) for part in source]
    for copies, part in zip(routed, source, strict=True):
        copies[rows[rows >= 0]] = part[(rows >= 0).nonzero()[:, 0]].float()
    return Case(
        memory,
        octile.moe_route,
        x=x,
        topk_ids=memory.input(ids),
        num_experts=experts,
        out=(
            operands.quantized_output(memory, routed),
            memory.int32_output(offsets),
            memory.int32_output(rows),
        ),
        expert_map=optional_input(memory, expert_map),
        **_checking(draw, ids, expert_map, experts),
        **rule,
        **operands.launch_options(draw),
    )


def combine(draw, tokens, top_k, rows_of_y, hidden, dtype):
    memory, y = Memory(draw), real_values(draw, dtype, rows_of_y, hidden)
    rows = draw.integers(-2, rows_of_y + 1, tokens, top_k, dtype=np.int32)
    weights = draw.scales(tokens, top_k).to(draw.pick(*PLAIN_DTYPES))
    weights[(rows < 0) | (rows >= rows_of_y)] = torch.nan
    return Case(
        memory,
        octile.moe_combine,
        y=memory.input(y),
        rows=memory.contiguous_input(rows),
        topk_weights=memory.input(weights),
        **_sums(draw, memory, _combined(y, rows, weights), draw.pick(*PLAIN_DTYPES)),
        **operands.launch_options(draw),
    )


def _down_weights(draw, experts, hidden, width):
    """Activations are not small integers, so each row takes only one, which keeps its sum exact."""
    data = draw.integers(-3, 3, experts, hidden, 1).expand(-1, -1, width)
    chosen = draw.integers(0, max(width - 1, 0), experts, hidden, 1, dtype=np.int32)
    scale_rows = draw.pick(blocks(hidden), blocks(hidden), hidden)
    # Small enough for float16.
    scales = draw.scales(experts, scale_rows, blocks(width)) / 1024
    return data * (torch.arange(width, dtype=torch.int32) == chosen), scales


def _expert_products(rows, weights, bias, local):
    sums = oracle.grouped_product(rows, weights, local).float()
    if bias is None:
        return sums
    return sums + (bias if bias.ndim == 1 else bias[local])


def layer(draw, tokens, top_k, experts, hidden, width, dtype):
    memory, out_dtype = Memory(draw), draw.pick(*PLAIN_DTYPES)
    ids, expert_map, local = _choices(draw, tokens, top_k, experts)
    x = operands.operand(draw, tokens, hidden)
    # Under either rule, quantizing these tokens loses nothing.
    rule = draw.pick(
        {"amax_floor": 1e-4, "power_of_two": True}, {"amax_floor": 28.0, "power_of_two": False}
    )
    epilogue = draw.pick("gated", *operands.ACTIVATING)
    gate_up, plain_gate_up, gate = operands.activated_weights(
        draw, epilogue, experts, width, hidden
    )
    down = _down_weights(draw, experts, hidden, width)
    biases = [operands.bias(draw, experts or None, n) for n in (gate_up[0].shape[1], hidden)]
    weights = draw.scales(tokens, top_k).to(draw.pick(*PLAIN_DTYPES))

    values = oracle.values(x)
    repeated = values.repeat_interleave(top_k, 0), None
    sums = _expert_products(repeated, plain_gate_up, biases[0], local.flatten())
    activations = operands.quantized(oracle.gated(sums.double(), gate), rule)
    y = _expert_products(activations, down, biases[1], local.flatten())
    y = y if out_dtype == torch.float32 else y.bfloat16()
    rows = torch.arange(tokens * top_k).view(local.shape).masked_fill(local < 0, -1)
    options = operands.execution_options(draw)
    # Otherwise the tensor cores may multiply the scales, which is exact only for powers of two.
    options["batch_invariant"] |= not rule["power_of_two"] and down[1].shape[1] == hidden
    return Case(
        memory,
        octile.moe,
        x=place_operand(draw, memory, x) if dtype == E4M3 else memory.input(values.to(dtype)),
        w_gate_up=place_operand(draw, memory, gate_up),
        w_down=place_operand(draw, memory, down),
        topk_ids=memory.input(ids),
        topk_weights=memory.input(weights),
        expert_map=optional_input(memory, expert_map),
        gate=gate,
        gate_up_bias=optional_input(memory, biases[0]),
        down_bias=optional_input(memory, biases[1]),
        **_sums(draw, memory, _combined(y, rows, weights), out_dtype),
        **_checking(draw, ids, expert_map, experts),
        **rule,
        **options,
    )
