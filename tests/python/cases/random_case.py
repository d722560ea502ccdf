"""Draws an operation and its sizes."""

import functools
import math

import torch

from cases import experts, fused, gradients, products, quantizers, router
from cases.draw import Draw
from cases.operands import ACTIVATING, PLAIN_DTYPES
from oracle import E4M3

# The oracle's time goes with the elements of a case's tensors.
USUAL_ELEMENTS, MOST_ELEMENTS = 700_000, 5_000_000


def _sizes(draw, elements_of, *limits):
    """Sizes up to `limits`, drawn again until the case is affordable."""
    budget = MOST_ELEMENTS if draw.chance(0.03) else USUAL_ELEMENTS
    while True:
        sizes = [draw.size(limit) for limit in limits]
        if elements_of(*sizes) <= budget:
            return sizes


def _product_elements(groups, m, n, k):
    return groups * (m * k + n * k + 2 * m * n)


def _epilogue(draw):
    return draw.pick("gated", "gated", *ACTIVATING) if draw.chance(0.25) else "plain"


def _product_sizes(draw, most_groups, epilogue="plain"):
    def elements_of(groups, m, n, k):
        return _product_elements(groups or 1, m + 8, n * (1 + (epilogue == "gated")), k)

    limits = draw.pick((64, 1200, 5000), (300, 400, 5000), (1200, 1200, 1200), (1200, 1200, 400))
    return _sizes(draw, elements_of, most_groups, *limits)


def _group_count_limit(draw):
    """A warp reads 32 groups at a time."""
    return draw.pick(3, 5, 9, 70)


def _group_sizes(draw, groups, most):
    return [0 if draw.chance(0.2) else draw.pick(most, draw.size(most)) for _ in range(groups)]


def _leading(draw):
    return [draw.between(1, 3) for _ in range(draw.pick(0, 0, 0, 1, 2, 3))]


def _dense(draw):
    epilogue, leading = _epilogue(draw), _leading(draw)
    _, m, n, k = _product_sizes(draw, 1, epilogue)
    m = -(-m // math.prod(leading))
    return products.dense(draw, m, n, k, epilogue, leading, draw.pick(128, 128, 128, 1))


def _batched(draw):
    epilogue = _epilogue(draw)
    return products.batched(
        draw, *_product_sizes(draw, _group_count_limit(draw), epilogue), epilogue
    )


def _grouped(routing, draw):
    epilogue = _epilogue(draw)
    groups, m, n, k = _product_sizes(draw, _group_count_limit(draw), epilogue)
    return products.grouped(draw, routing, _group_sizes(draw, groups, m), n, k, epilogue)


def _wgrad(draw):
    def elements_of(groups, m, n, k):
        return _product_elements(groups or 1, m, n, k + 128)

    groups, m, n, k = _sizes(draw, elements_of, _group_count_limit(draw), 700, 700, 900)
    ks, flat = _group_sizes(draw, groups, k), draw.chance(0.5)
    # A GPU copies flat groups unless all their lengths are multiples of 16.
    unit = draw.pick(1, 16, 128) if flat else 1
    return products.wgrad(draw, [size + -size % unit for size in ks], m, n, flat)


def _list(draw):
    # The set-up kernels take 16 or about 80 problems at a time.
    count = draw.pick(16, 17, 89) if draw.chance(0.03) else draw.pick(1, 1, 2, 2, 3, 5)
    limit = 700 if count < 16 else 40
    elements_of = functools.partial(_product_elements, count)
    shapes = [_sizes(draw, elements_of, limit, limit, 2 * limit) for _ in range(count)]
    return products.product_list(draw, shapes, draw.pick(E4M3, E4M3, torch.bfloat16, torch.float16))


def _matrices(draw, most_groups):
    def elements_of(groups, rows, k):
        return 4 * (groups or 1) * (rows + 128) * (k + 128)

    return _sizes(draw, elements_of, most_groups, 600, 2500)


def _shape(draw, leading):
    _, rows, k = _matrices(draw, 1)
    return *leading, -(-rows // math.prod(leading)), k


def _quantize(draw):
    dtype = draw.pick(*PLAIN_DTYPES)
    if draw.chance(0.3):
        return quantizers.quantize_counts(draw, *_matrices(draw, 5), dtype)
    return quantizers.quantize(draw, _shape(draw, _leading(draw)), dtype, draw.pick(1, 1, 128))


def _transpose(draw):
    dtype = draw.pick(*PLAIN_DTYPES)
    if draw.chance(0.5):
        return quantizers.transpose(draw, _shape(draw, _leading(draw)[:1]), dtype)
    groups, rows, k = _matrices(draw, _group_count_limit(draw))
    sizes = _group_sizes(draw, groups, rows)
    if draw.chance(0.4):
        return quantizers.transpose_gathered(draw, sizes, draw.size(200), k, dtype)
    return quantizers.transpose_groups(draw, sizes, k, dtype)


def _backward(draw):
    is_grouped = draw.chance(0.6)
    groups, rows, k = _matrices(draw, _group_count_limit(draw) if is_grouped else 1)
    sizes = _group_sizes(draw, groups, rows) if is_grouped else rows
    if draw.chance(0.4):
        return gradients.gradient(draw, sizes, k, draw.pick(*PLAIN_DTYPES))
    return gradients.gate(draw, sizes, k // 2, draw.pick(torch.bfloat16, torch.float32))


def _dequantize(draw):
    return quantizers.dequantize(draw, _shape(draw, _leading(draw)))


def _fused(draw):
    def elements_of(rows, k):
        return 6 * rows * (k + 128)

    rows, k = _sizes(draw, elements_of, *draw.pick((600, 2500), (12, 40000)))
    leading = _leading(draw)[:1]
    shape = (k,) if draw.chance(0.05) else (*leading, -(-rows // math.prod(leading)), k)
    dtype = draw.pick(*PLAIN_DTYPES)
    if draw.chance(0.4):
        return fused.gate(draw, shape, dtype)
    return fused.rms_norm(draw, shape, dtype, adds=draw.chance(0.6))


def _choice_sizes(draw, most_targets):
    def elements_of(tokens, top_k, targets, hidden):
        return 2 * (tokens * (top_k + 1) + targets) * (hidden + 8)

    return _sizes(draw, elements_of, 700, draw.pick(4, 8, 20), most_targets, 2500)


def _route(draw):
    return experts.route(draw, *_choice_sizes(draw, 300), draw.pick(E4M3, *PLAIN_DTYPES))


def _sort(draw):
    return experts.sort(draw, draw.size(3000), draw.size(draw.pick(4, 8, 20)), draw.size(600))


def _combine(draw):
    return experts.combine(draw, *_choice_sizes(draw, 100), draw.pick(*PLAIN_DTYPES))


def _choose(draw):
    groups = draw.pick(1, 1, 8, draw.between(2, 32))
    size = draw.size(draw.pick(64, 512, router.MOST_EXPERTS) // groups)
    top_k, shared = draw.size(draw.pick(10, 10, router.MOST_CHOICES)), draw.pick(0, 0, 1, 2, 35)
    scoring = draw.pick("softmax", "sigmoid")
    return router.choose(
        draw, draw.size(70), top_k, groups, size, scoring, draw.chance(0.5), shared
    )


def _layer(draw):
    def elements_of(tokens, top_k, count, hidden, width):
        return 3 * count * hidden * width + 3 * tokens * (top_k + 1) * (hidden + width + 128)

    sizes = _sizes(draw, elements_of, 300, 8, _group_count_limit(draw), 700, 400)
    return experts.layer(draw, *sizes, draw.pick(E4M3, *PLAIN_DTYPES))


def _few_tokens(draw):
    """Mostly in sizes that the two kernels for them take."""

    def elements_of(count, hidden, width):
        return 3 * count * hidden * width

    count, *widths = _sizes(draw, elements_of, 9, *draw.pick((700, 400), (4000, 100), (100, 2500)))
    widths = [size + -size % draw.pick(16, 16, 8) for size in widths]
    tokens, top_k = draw.between(1, 7), draw.pick(8, 8, draw.between(1, 10), 32)
    dtype = draw.pick(torch.bfloat16, torch.float16, E4M3)
    return experts.layer(draw, tokens, top_k, count, *widths, dtype)


_GROUPED = [functools.partial(_grouped, routing) for routing in products.ROUTINGS]
_PLANNED = [_dense, _dense, _batched, *_GROUPED, _wgrad, _list] * 2
# The layer's two products have no plan in common, so none can be forced.
_UNPLANNED = [_quantize, _transpose, _dequantize, _fused, _choose, _route, _combine]
_UNPLANNED += [_backward, _sort, _layer, _layer, _few_tokens, _few_tokens]


def random_case(seed):
    draw = Draw(seed)
    operation = draw.pick(*_PLANNED, *_UNPLANNED)
    case = operation(draw)
    if operation in _PLANNED and draw.chance(0.75):
        case.plan_draw = draw
    return case
