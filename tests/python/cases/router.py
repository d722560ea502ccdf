"""Cases of moe_choose."""

import torch

import octile
import oracle
from cases import operands
from cases.case import Case
from cases.memory import Memory
from cases.operands import PLAIN_DTYPES, optional_input

MOST_EXPERTS, MOST_CHOICES = 2048, 256


def _logits(draw, tokens, experts):
    """So far apart that every exponential is 0 or 1. Many are equal, and some are masked."""
    steps = draw.integers(-60, 1, tokens, experts).float()
    steps = steps.maximum(draw.integers(-60, 0, tokens, 1)) + draw.integers(0, 3, tokens, 1)
    is_masked = draw.integers(0, 9, tokens, experts) == 0
    is_masked[:, :1] = False
    return (128 * steps).masked_fill(is_masked, -torch.inf).to(draw.pick(*PLAIN_DTYPES))


def _shared_weight(draw, memory, tokens, shared):
    """The argument, and the weights that it stands for."""
    columns = draw.pick(shared or None, 1, None)
    if columns is None:
        number = draw.pick(None, 0.25)
        return number, torch.full((tokens, shared), number or 1.0)
    weights = draw.normal(tokens, columns).to(draw.pick(*PLAIN_DTYPES))
    return memory.input(weights), weights.float().expand(tokens, shared)


def choose(draw, tokens, top_k, groups, group_size, scoring, has_bias=False, shared=0):
    """`top_k` is cut to what the groups allow."""
    memory, experts = Memory(draw), groups * group_size
    top_groups = draw.pick((groups + 1) // 2, draw.between(1, groups))
    top_k = min(top_k, top_groups * group_size, MOST_CHOICES - shared)
    rule = {
        "scoring": scoring,
        "groups": groups,
        "top_groups": top_groups,
        "group_score": draw.pick("top2_sum", "max") if group_size > 1 else "max",
        "renormalize": draw.pick(True, False),
        "scale": draw.pick(2.5, 1.0, -0.3),
    }
    logits, bias = _logits(draw, tokens, experts), None
    if has_bias:
        bias = (draw.integers(-24, 24, experts) / 16).to(draw.pick(*PLAIN_DTYPES))
    ids, weights = oracle.choose(logits, top_k, bias=bias, **rule)
    shared_weight, shared_weights = _shared_weight(draw, memory, tokens, shared)
    ids = torch.cat([ids, torch.arange(experts, experts + shared).expand(tokens, -1)], 1)
    return Case(
        memory,
        octile.moe_choose,
        logits=memory.input(logits),
        top_k=top_k,
        bias=optional_input(memory, bias),
        shared_experts=shared,
        shared_weight=shared_weight if shared else None,
        out=(
            memory.output(ids.float(), torch.int32),
            memory.output(torch.cat([weights, shared_weights], 1), draw.pick(*PLAIN_DTYPES[::-1])),
        ),
        **rule,
        **operands.launch_options(draw),
    )
