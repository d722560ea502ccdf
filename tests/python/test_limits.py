"""Input at each documented limit works, and input past it is refused before anything is done."""

import numpy as np
import pytest
import torch

import octile
from cases.case import run_together
from cases.draw import PlainDraw
from cases.experts import layer
from cases.operations import plain_case
from cases.products import dense
from oracle import E4M3, product
from support import assert_same, int32, integers

MOST_EXTENT, MOST_GROUPS, MOST_TOP_K = 2**30, 65536, 256


def huge(*shape, dtype=E4M3):
    """Of any shape, in one element of memory."""
    return torch.empty(1, dtype=dtype).expand(shape)


def floats(*shape):
    return huge(*shape, dtype=torch.bfloat16)


def ints(*shape):
    return huge(*shape, dtype=torch.int32)


def call_moe(tokens=1, top_k=1, experts=1, hidden=8, width=8):
    weights = huge(experts, 2 * width, hidden), huge(experts, hidden, width)
    choices = ints(tokens, top_k), floats(tokens, top_k)
    octile.moe(floats(tokens, hidden), *weights, *choices, out=floats(tokens, hidden))


# Each takes the size of one dimension.
DIMENSIONS = {
    "gemm_m": lambda size: octile.gemm(huge(size, 8), huge(0, 8)),
    "gemm_n": lambda size: octile.gemm(huge(0, 8), huge(size, 8)),
    "gemm_k": lambda size: octile.gemm(huge(1, size), huge(1, size)),
    "gemm_leading": lambda size: octile.gemm(huge(2, size // 2 + 1, 8), huge(0, 8)),
    "gated": lambda size: octile.gemm(huge(1, size), huge(2, size), gate=octile.Gate()),
    "grouped": lambda size: octile.grouped_gemm(huge(1, size), huge(1, 1, size), offsets=ints(1)),
    "wgrad": lambda size: octile.grouped_wgrad(huge(1, size), huge(1, size), offsets=ints(1)),
    "list": lambda size: octile.gemm_list([huge(1, size)], [huge(1, size)]),
    "moe_tokens": lambda size: call_moe(tokens=size),
    "moe_hidden": lambda size: call_moe(hidden=size),
    "moe_width": lambda size: call_moe(width=size),
    "moe_choose": lambda size: octile.moe_choose(floats(size, 0), 0),
    "moe_route": lambda size: octile.moe_route(floats(0, size), ints(0, 1), 1),
    "moe_combine": lambda size: octile.moe_combine(floats(size, 8), int32([[0]]), floats(1, 1)),
    "quantize": lambda size: octile.quantize(floats(0, size)),
    "quantize_transposed": lambda size: octile.quantize_transposed(floats(size, 0)),
    "dequantize": lambda size: octile.dequantize(huge(0, size)),
}


@pytest.mark.parametrize("dimension", DIMENSIONS)
def test_a_dimension_past_the_limit(device, dimension):
    with pytest.raises(ValueError, match=f"must each number 0 to {MOST_EXTENT}"):
        DIMENSIONS[dimension](MOST_EXTENT + 1)


GROUP_COUNTS = {
    "offsets": lambda count: octile.grouped_gemm(
        huge(1, 8), huge(count, 1, 8), offsets=ints(count)
    ),
    "indices": lambda count: octile.grouped_gemm(huge(1, 8), huge(count, 1, 8), indices=ints(1)),
    "counts": lambda count: octile.grouped_gemm(*[huge(count, 1, 8)] * 2, counts=ints(count)),
    "wgrad": lambda count: octile.grouped_wgrad(huge(1, 8), huge(1, 8), offsets=ints(count)),
    "list": lambda count: octile.gemm_list(*[[huge(0, 8)] * count] * 2, out=[floats(0, 0)] * count),
    "moe": lambda count: call_moe(experts=count),
    "moe_route": lambda count: octile.moe_route(floats(1, 8), ints(1, 1), count),
    "quantize_transposed": lambda count: octile.quantize_transposed(
        floats(1, 1), offsets=ints(count)
    ),
}


@pytest.mark.parametrize("operation", GROUP_COUNTS)
def test_too_many_groups(device, operation):
    with pytest.raises(
        ValueError, match=f"{MOST_GROUPS + 1} .*at most {MOST_GROUPS} are supported"
    ):
        GROUP_COUNTS[operation](MOST_GROUPS + 1)


def test_too_many_choices(device):
    rows = torch.zeros(1, MOST_TOP_K + 1, dtype=torch.int32)
    for call in (
        lambda: call_moe(top_k=MOST_TOP_K + 1),
        lambda: call_moe(tokens=MOST_EXTENT // 2 + 1, top_k=2),
        lambda: call_moe(tokens=2**20 + 1, hidden=2**20),
        lambda: octile.moe_route(floats(1, 8), rows, 1),
        lambda: octile.moe_combine(floats(1, 8), rows, floats(*rows.shape)),
    ):
        with pytest.raises(ValueError, match=f"at most {MOST_TOP_K} choices a token"):
            call()


def test_too_many_tiles(device):
    with pytest.raises(ValueError, match=f"tiles of 16 x 32, and at most {MOST_EXTENT}"):
        call_moe(tokens=2**24, width=2**16)


EXTENT, GROUPS = f"must each number 0 to {MOST_EXTENT}$", f"at most {MOST_GROUPS} are supported"
TILES, CHOICES = f"x 32, and at most {MOST_EXTENT} ", f"at most {MOST_TOP_K} choices a token"
PAST, WIDE = MOST_EXTENT + 1, 2**24


def moe_without_out(tokens, hidden):
    weights = huge(1, 2, hidden), huge(1, hidden, 1)
    octile.moe(floats(tokens, hidden), *weights, ints(tokens, 1), floats(tokens, 1))


# No machine has the memory for these results.
UNALLOCATABLE = {
    "gemm_m": (EXTENT, lambda: octile.gemm(huge(PAST, 128), huge(WIDE, 128))),
    "gemm_tiles": (TILES, lambda: octile.gemm(huge(WIDE, 8), huge(WIDE, 8))),
    "batched_tiles": (TILES, lambda: octile.gemm(huge(64, WIDE, 8), huge(64, WIDE, 8))),
    "gated_tiles": (TILES, lambda: octile.gemm(
        huge(WIDE, 8), huge(WIDE, 8), gate=octile.Gate(), out_dtype=octile.Quantized)),
    "grouped_groups": (GROUPS, lambda: octile.grouped_gemm(
        *[huge(2**17, 2**13, 8)] * 2, counts=ints(2**17))),
    "indices_tiles": (f"of 1 {TILES}", lambda: octile.grouped_gemm(
        huge(WIDE, 8), huge(1, WIDE, 8), indices=ints(WIDE))),
    "wgrad_groups": (GROUPS, lambda: octile.grouped_wgrad(
        *[huge(4096, 8)] * 2, offsets=ints(WIDE))),
    "wgrad_tiles": (TILES, lambda: octile.grouped_wgrad(*[huge(WIDE, 8)] * 2, offsets=ints(1))),
    "list": (f"problem 1: .*{TILES}", lambda: octile.gemm_list(*[[huge(1, 8), huge(WIDE, 8)]] * 2)),
    "moe_tokens": (EXTENT, lambda: moe_without_out(PAST, WIDE)),
    "moe_elements": (CHOICES, lambda: moe_without_out(WIDE, WIDE)),
    "route_experts": (GROUPS, lambda: octile.moe_route(floats(1, 8), ints(1, 1), 2**46)),
    "route_top_k": (CHOICES, lambda: octile.moe_route(floats(1, WIDE), ints(1, WIDE), 1)),
    "combine": (CHOICES, lambda: octile.moe_combine(
        floats(1, WIDE), ints(WIDE, 1), floats(WIDE, 1))),
    "quantize": (EXTENT, lambda: octile.quantize(floats(PAST, WIDE))),
    "transposed": (EXTENT, lambda: octile.quantize_with_transpose(floats(WIDE, PAST))),
    "transposed_groups": (GROUPS, lambda: octile.quantize_transposed(
        floats(1, WIDE), offsets=ints(WIDE))),
    "dequantize": (EXTENT, lambda: octile.dequantize(huge(PAST, WIDE))),
    "numpy": (EXTENT, lambda: octile.quantize(np.broadcast_to(np.float32(0), (PAST, WIDE)))),
}  # fmt: skip


@pytest.mark.parametrize("case", UNALLOCATABLE)
def test_a_limit_explains_a_result_that_cannot_be_allocated(case):
    message, call = UNALLOCATABLE[case]
    with pytest.raises(ValueError, match=message):
        call()


def test_within_the_limits_the_allocator_speaks():
    with pytest.raises(RuntimeError, match="allocate"):
        octile.moe_route(floats(2**16, WIDE), ints(2**16, MOST_TOP_K), MOST_GROUPS)


def test_too_large_an_alignment(device):
    with pytest.raises(ValueError, match="alignment is 65537; it must be 1 to 65536"):
        octile.grouped_gemm(huge(1, 8), huge(1, 1, 8), offsets=ints(1), alignment=65537)


@pytest.mark.parametrize("operation", ["counts", "wgrad", "moe_route"])
def test_the_most_groups(back_end, operation):
    run_together([plain_case(operation, groups=MOST_GROUPS, m=1, n=1, k=1)], back_end)


@pytest.mark.parametrize("routing", ["offsets", "indices"])
def test_rows_for_the_last_of_the_most_experts(device, routing):
    a, b = integers(3, 16), integers(MOST_GROUPS, 2, 16)
    values = [0] * (MOST_GROUPS - 1) + [3] if routing == "offsets" else [MOST_GROUPS - 1] * 3
    result = octile.grouped_gemm(a, b, **{routing: int32(values)})
    assert_same(result, product((a, None), (b[-1], None)))


def test_the_other_limits_can_be_reached(back_end):
    cases = [
        dense(PlainDraw(0), 2, 8, 16, leading=(2,) * 6),
        layer(PlainDraw(0), 2, MOST_TOP_K, 5, 16, 16, torch.bfloat16),
        plain_case("offsets", groups=2, m=3, n=8, k=16, alignment=65536),
    ]
    run_together(cases, back_end)
