"""The inputs on which FP8 libraries have been known to fail, given to every operation."""

import itertools

import pytest
import torch

import octile
import oracle
from cases.case import run_together
from cases.memory import bits
from cases.operations import (
    ACCUMULATING,
    GROUPS_OF_ROWS,
    LAYERS,
    OPERATIONS,
    PRODUCTS,
    SCALED_PRODUCTS,
    plain_case,
)
from oracle import product
from support import assert_same, int32


@pytest.mark.parametrize("operation", PRODUCTS)
def test_odd_tile_counts_on_any_number_of_sms(back_end, operation):
    sizes = {1: 384, 2: 128, 111: 640, 131: 384}
    cases = [plain_case(operation, m=size, n=size, num_sms=sms) for sms, size in sizes.items()]
    run_together(cases, back_end)


@pytest.mark.parametrize("operation", ["counts", "gated_counts", "quantize_counts"])
def test_capacity_under_a_tile(back_end, operation):
    run_together([plain_case(operation, m=m, bad_value=m + 1000) for m in (1, 16, 65)], back_end)


@pytest.mark.parametrize("operation", GROUPS_OF_ROWS)
def test_the_hint_changes_only_the_speed(back_end, operation):
    cases = [plain_case(operation, groups=5, m=500, expected_rows=rows) for rows in (0, 1, 512)]
    run_together(cases, back_end)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_nothing_to_do(back_end, operation):
    cases = [plain_case(operation, **{size: 0}) for size in ("groups", "m", "n", "k")]
    run_together(cases, back_end)


@pytest.mark.parametrize("operation", ACCUMULATING)
def test_no_k_keeps_an_accumulated_output(back_end, operation):
    run_together([plain_case(operation, k=0, accumulate=True)], back_end)


@pytest.mark.parametrize("operation", GROUPS_OF_ROWS)
def test_garbage_in_padding(back_end, operation):
    garbage = (torch.nan, torch.inf, -1.0)
    run_together([plain_case(operation, alignment=128, garbage=g) for g in garbage], back_end)


@pytest.mark.parametrize(
    "operation",
    [
        *GROUPS_OF_ROWS, *LAYERS, "moe_sort", "moe_route", "quantize_counts", "transpose_groups",
        "transpose_gathered", "gradient_groups", "gate_backward_groups",
    ],
)  # fmt: skip
def test_bad_routing_values(back_end, operation):
    """With three groups of 105 rows in all, the value 3 is an id too large or an end that falls."""
    values = itertools.product((-7, 3, 106, 2**31 - 1), range(3))
    run_together([plain_case(operation, seed=s, bad_value=bad) for bad, s in values], back_end)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_ragged_sizes(back_end, operation):
    sizes = zip(itertools.cycle((1, 7, 129, 576)), (1, 16, 100, 136, 1368), strict=False)
    cases = [plain_case(operation, m=33, n=n, k=k) for n, k in sizes]
    cases += [plain_case(operation, m=5, n=24, k=128 * blocks) for blocks in range(1, 18)]
    run_together(cases, back_end)


@pytest.mark.parametrize("operation", PRODUCTS)
def test_very_long_k(back_end, operation):
    sizes = {"groups": 1, "m": 3, "n": 4, "k": 262144}
    run_together([plain_case(operation, **sizes, block_rows=rows) for rows in (1, 128)], back_end)


LAYOUTS = [
    {"padding": 4},
    {"is_unaligned": True, "padding": 3},
    {"is_unaligned": True, "start": 1},
    {"step": 2},
    {"axis_order": lambda axes: axes[::-1]},
    {"axis_order": lambda axes: axes[1::-1] + axes[2:]},  # column-major
    {"axis_order": lambda axes: axes[:1] + axes[:0:-1]},  # sequence and heads swapped
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_views_of_every_tensor(back_end, operation):
    run_together([plain_case(operation, m=7, n=384, k=384, **way) for way in LAYOUTS], back_end)


@pytest.mark.parametrize("operation", [*SCALED_PRODUCTS, "dequantize"])
def test_scales_in_any_form_are_used_as_given(back_end, operation):
    forms = [{"e8m0": True}, {"expanded_scales": True}, {"scale_factors": [1.5]}]
    run_together([plain_case(operation, m=7, n=384, k=384, **form) for form in forms], back_end)


@pytest.mark.parametrize("operation", SCALED_PRODUCTS)
def test_tiny_scales(back_end, operation):
    factors = [[0.0], [2.0**-83], [2.0**-133], [2.0**-100, 2.0**27], [2.0**27, 2.0**-100]]
    run_together([plain_case(operation, scale_factors=each) for each in factors], back_end)


def run_with_far_stride(case, place, axis, spare):
    """Moves one tensor into `spare`, stretched along one axis to reach past 2^31 elements."""
    strides = list(place.strides)
    strides[axis] = (2**31 // (place.shape[axis] - 1) // 128 + 1) * 128
    memory = case.image.to(spare.device, copy=True)
    near, far = place.within(memory), spare.view(place.dtype).as_strided(place.shape, strides)
    bits(far).copy_(bits(near))
    case.replacing(place, far, memory)()
    bits(near).copy_(bits(far))
    case.memory.check(case.image, memory.cpu())


def test_strides_past_2_to_the_31(back_end):
    """A single test, so that parallel workers do not each take the memory."""
    spare = torch.empty(2**33 + 2**20, dtype=torch.uint8, device=back_end)
    for operation in OPERATIONS:
        case = plain_case(operation, m=3, n=8)
        for place in case.memory.places_in_any_strides:
            for axis, size in enumerate(place.shape):
                if 1 < size <= 16:
                    run_with_far_stride(case, place, axis, spare)
    del spare
    torch.cuda.empty_cache()


def _through_the_gate(x, **rule):
    """With no K, the result is the activation of the bias: here `2 * 0.5 * x`."""
    nothing = [torch.empty(len(x), rows, 0).to(oracle.E4M3) for rows in (1, 2 * x.shape[1])]
    bias = torch.cat([torch.full_like(x, 2), x], 1)
    gate = octile.Gate(alpha=0.0)
    pair = octile.gemm(*nothing, bias, gate=gate, out_dtype=octile.Quantized, **rule)
    return [part[:, 0] for part in pair]


QUANTIZERS = {
    "quantize": octile.quantize,
    "transposed": lambda x, **rule: octile.quantize_transposed(x.T.contiguous(), **rule),
    "with_transpose": lambda x, **rule: octile.quantize_with_transpose(x, **rule)[0],
    "counts": lambda x, **rule: [
        part[0] for part in octile.quantize(x[None], counts=int32([len(x)]), **rule)
    ],
    "moe_route": lambda x, **rule: octile.moe_route(x, int32([[0]] * len(x)), 1, **rule).tokens,
    "gated": _through_the_gate,
}


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_quantizer_extremes(device, quantizer, power_of_two):
    largest = torch.finfo(torch.bfloat16).max
    x = torch.tensor([0, 1e-38, largest, 1, 1, 1]).bfloat16().repeat_interleave(128).repeat(2, 1)
    x[0, 3 * 128], x[0, 4 * 128 + 77] = torch.inf, torch.nan
    results = (
        run(x, power_of_two=power_of_two) for run in (QUANTIZERS[quantizer], oracle.quantize)
    )
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected)


def _stacked(operand):
    return tuple(torch.stack([part, part]) for part in operand)


def _by_offsets(a, b, **options):
    return octile.grouped_gemm(
        a, _stacked(b), offsets=int32([len(a[0]) // 3, len(a[0])]), **options
    )


def _by_indices(a, b, **options):
    ids = (torch.arange(len(a[0])) >= len(a[0]) // 3).int()
    return octile.grouped_gemm(a, _stacked(b), indices=ids, **options)


def _by_counts(a, b, **options):
    counts = int32([1, len(a[0])])
    return octile.grouped_gemm(_stacked(a), _stacked(b), counts=counts, **options)[1]


# Each gives `a @ b.T` by another route.
ROW_PRODUCTS = {
    "dense": octile.gemm,
    "batched": lambda a, b, **options: octile.gemm(_stacked(a), _stacked(b), **options)[1],
    "offsets": _by_offsets,
    "indices": _by_indices,
    "counts": _by_counts,
}
ALL_PRODUCTS = {
    **ROW_PRODUCTS,
    "list": lambda a, b, **options: octile.gemm_list([a], [b], **options)[0],
}
GATED = {f"gated_{name}": run for name, run in ROW_PRODUCTS.items()}


def _as_a_layer(a, b, **options):
    hidden, width = b[0].shape[1], len(b[0]) // 2
    down = octile.quantize(torch.arange(hidden * width).sin().view(hidden, width), (128, 128))
    ids = torch.tensor([1, 0]).expand(len(a[0]), 2)
    return octile.moe(a, _stacked(b), _stacked(down), ids, torch.ones(ids.shape), **options)


def last_rows(operation, a, b, rows, **options):
    run = {**ALL_PRODUCTS, **GATED, "moe": _as_a_layer}[operation]
    if operation in GATED:
        options["gate"] = octile.Gate()
    return run(tuple(part[-rows:] for part in a), b, out_dtype=torch.float32, **options)


@pytest.mark.parametrize("operation", [*ALL_PRODUCTS, *GATED, "moe"])
def test_batch_invariance(device, operation):
    a, b = (
        octile.quantize(torch.randn(4096, 1024)),
        octile.quantize(torch.randn(64, 1024), (128, 128)),
    )
    [alone] = last_rows(operation, a, b, 1, batch_invariant=True)
    for m in (31, 33, 128, 4096):
        assert_same(last_rows(operation, a, b, m, batch_invariant=True)[-1], alone)


@pytest.mark.parametrize("operation", [*ALL_PRODUCTS, *GATED, "moe"])
def test_a_huge_row_leaves_its_neighbours_alone(device, operation):
    x, b = torch.randn(70, 256), octile.quantize(torch.randn(256, 256), (128, 128))
    clean = last_rows(operation, octile.quantize(x), b, 70)
    x[0] = 3e38
    assert_same(last_rows(operation, octile.quantize(x), b, 70)[1:], clean[1:])


def _as_a_weight_gradient(a, b, **options):
    return octile.grouped_wgrad(a, b, offsets=int32([0, a[0].shape[1]]), **options)[1]


def _as_a_gate(a, b, **options):
    """Up is zero, so the result is `gate * 0.5 * 2`."""
    data = torch.cat([b[0].view(torch.uint8), torch.zeros(b[0].shape, dtype=torch.uint8)])
    halves = data.view(oracle.E4M3), b[1].repeat(2, 1)
    return octile.gemm(a, halves, gate=octile.Gate(alpha=0.0, beta=2.0), **options)


@pytest.mark.parametrize("operation", [*ALL_PRODUCTS, "wgrad", "gated"])
def test_long_positive_sums_stay_accurate(device, operation):
    run = {**ALL_PRODUCTS, "wgrad": _as_a_weight_gradient, "gated": _as_a_gate}[operation]
    a, b = (
        octile.quantize(torch.rand(16, 16384)),
        octile.quantize(torch.rand(128, 16384), (128, 128)),
    )
    exact = product(a, b)
    assert (run(a, b, out_dtype=torch.float32) - exact).norm() < 1e-3 * exact.norm()
