"""Every operation in terms of the same four sizes, so that one test can serve them all."""

from functools import partial

import torch

from cases import experts, fused, gradients, products, quantizers, router
from cases.draw import PlainDraw
from cases.operands import ACTIVATING
from oracle import E4M3

BF16 = torch.bfloat16


def _ragged(draw, groups, most):
    return draw.shuffled([(most, 0, (most + 1) // 2)[group % 3] for group in range(groups)])


def _dense(draw, groups, m, n, k, epilogue="plain"):
    return products.dense(draw, m, n, k, epilogue)


def _grouped(routing, draw, groups, m, n, k, epilogue="plain"):
    return products.grouped(draw, routing, _ragged(draw, groups, m), n, k, epilogue)


def _wgrad(draw, groups, m, n, k, flat=False):
    return products.wgrad(draw, _ragged(draw, groups, k), m, n, flat)


def _list(dtype, draw, groups, m, n, k):
    return products.product_list(draw, [(m, n, k)] * groups, dtype)


def _layer(dtype, draw, groups, m, n, k):
    return experts.layer(draw, m, 2, groups, k, n, dtype)


def _combine(draw, groups, m, n, k):
    return experts.combine(draw, m, groups, n, k, BF16)


def _choose(draw, groups, m, n, k):
    return router.choose(draw, m, groups, 1, min(k, router.MOST_EXPERTS), "softmax")


def _choose_in_groups(draw, groups, m, n, k):
    return router.choose(draw, m, min(k, 5), groups or 1, n // 2, "sigmoid", True, shared=2)


def _transpose_groups(draw, groups, m, n, k):
    return quantizers.transpose_groups(draw, _ragged(draw, groups, m), k, BF16)


def _transpose_gathered(draw, groups, m, n, k):
    return quantizers.transpose_gathered(draw, _ragged(draw, groups, m), n, k, BF16)


def _backward(build, is_grouped, draw, groups, m, n, k):
    return build(draw, _ragged(draw, groups, m) if is_grouped else m, k, BF16)


def _layer_of_few(dtype, draw, groups, m, n, k):
    return experts.layer(draw, min(m, 3), 3, groups, k, n + -n % 16, dtype)


def _layer_of_many(dtype, draw, groups, m, n, k):
    return experts.layer(draw, m, 8, groups, k, n, dtype)


_ROUTED = {routing: partial(_grouped, routing) for routing in products.ROUTINGS}
_ROUTED["gather"] = partial(products.gathering, _ROUTED["offsets"])
_UNGATED = {"dense": _dense, "batched": products.batched, **_ROUTED}
_GEMMS = {
    **_UNGATED,
    **{f"gated_{name}": partial(build, epilogue="gated") for name, build in _UNGATED.items()},
    **{f"{name}_dense": partial(_dense, epilogue=name) for name in ACTIVATING},
    "wgrad": _wgrad,
    "flat_wgrad": partial(_wgrad, flat=True),
    "list": partial(_list, E4M3),
}
_LAYERS = {
    name + suffix: partial(build, dtype)
    for name, build in {"moe": _layer, "moe_few": _layer_of_few, "moe_many": _layer_of_many}.items()
    for suffix, dtype in {"": BF16, "_e4m3": E4M3}.items()
}
_SCALED_PRODUCTS = {**_GEMMS, **_LAYERS}
_PRODUCTS = {
    **_SCALED_PRODUCTS,
    "bfloat16_list": partial(_list, BF16),
    "unquantized": lambda draw, g, m, n, k: products.dense_with(draw, m, n, k, unquantized=True),
    "unquantized_few": lambda draw, g, m, n, k: products.dense_with(
        draw, min(m, 2), n, k, unquantized=True
    ),
    "residual": lambda draw, groups, m, n, k: products.dense_with(draw, m, n, k, residual=True),
}
_BUILDERS = {
    **_PRODUCTS,
    "moe_sort": lambda draw, groups, m, n, k: experts.sort(draw, m, 2, groups),
    "moe_route": lambda draw, groups, m, n, k: experts.route(draw, m, 2, groups, k, BF16),
    "moe_combine": _combine,
    "moe_combine_residual": partial(experts.with_residual, "apart", _combine),
    "moe_residual": partial(experts.with_residual, "in_place", partial(_layer, BF16)),
    "moe_choose": _choose,
    "moe_choose_in_groups": _choose_in_groups,
    "quantize": lambda draw, groups, m, n, k: quantizers.quantize(draw, (groups, m, k), BF16, 1),
    "quantize_counts": lambda draw, g, m, n, k: quantizers.quantize_counts(draw, g, m, k, BF16),
    "transpose": lambda draw, groups, m, n, k: quantizers.transpose(draw, (groups, m, k), BF16),
    "transpose_groups": _transpose_groups,
    "transpose_gathered": _transpose_gathered,
    "gradient": partial(_backward, gradients.gradient, False),
    "gradient_groups": partial(_backward, gradients.gradient, True),
    "gate_backward": partial(_backward, gradients.gate, False),
    "gate_backward_groups": partial(_backward, gradients.gate, True),
    "dequantize": lambda draw, groups, m, n, k: quantizers.dequantize(draw, (groups, m, k)),
    "rms_norm": lambda draw, groups, m, n, k: fused.rms_norm(draw, (groups, m, k), BF16, False),
    "add_rms_norm": lambda draw, groups, m, n, k: fused.rms_norm(draw, (groups, m, k), BF16, True),
    "gate_quantize": lambda draw, groups, m, n, k: fused.gate(draw, (groups, m, k), BF16),
}

OPERATIONS, PRODUCTS, SCALED_PRODUCTS = list(_BUILDERS), list(_PRODUCTS), list(_SCALED_PRODUCTS)
LAYERS = list(_LAYERS)
ACCUMULATING = [*_GEMMS, "bfloat16_list"]
GROUPS_OF_ROWS = [*_ROUTED, *(f"gated_{routing}" for routing in _ROUTED)]


def plain_case(operation, groups=3, m=70, n=136, k=256, seed=0, **fixed):
    """Another seed changes the values and the routing, but not where the tensors lie."""
    draw = PlainDraw(seed, **fixed)
    case = _BUILDERS[operation](draw, groups, m, n, k)
    assert not draw.never_asked, f"{operation} has no such option"
    return case
