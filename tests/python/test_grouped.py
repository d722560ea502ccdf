"""Products grouped by expert: offsets, indices and counts."""

import pytest
import torch

import octile
from octile._runtime import planner
from oracle import E4M3, grouped_product, product
from support import (
    OUTPUT_DTYPES,
    Guarded,
    assert_same,
    int32,
    integers,
    one_plan_of_each_kind,
    per_block,
    per_row,
)

SIZES = {
    "few_rows": [4, 0, 1, 9, 3, 0, 0, 17],
    "skewed": [500, 0, 0, 1, 130],
    "just_past_a_tile": [129, 257, 65, 128],
    "many_groups": [index % 5 for index in range(1100)],
}


def layout(sizes, alignment=1, spare=0):
    """An id for each row, -1 for padding, and the groups' ends."""
    ids, ends = [], []
    for group, size in enumerate(sizes):
        ids += [-1] * (-len(ids) % alignment) + [group] * size
        ends.append(len(ids))
    return int32(ids + [-1] * spare), int32(ends)


def check(ids, groups, n=136, k=256, dtype=torch.bfloat16, **routing):
    a, b = per_row(len(ids), k), per_block(groups, n, k)
    output = Guarded(len(ids), n, dtype=dtype)
    octile.grouped_gemm(a, b, out=output.out, **routing)
    output.check(grouped_product(a, b, ids))


def masked_product(a, b, counts):
    expected = product(a, b)
    expected[torch.arange(expected.shape[1]) >= counts[:, None]] = torch.nan
    return expected


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("alignment", [1, 24, 128])
def test_offsets(device, sizes, alignment):
    ids, ends = layout(SIZES[sizes], alignment, spare=5)
    check(ids, len(ends), offsets=ends, alignment=alignment)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("alignment", [1, 128])
def test_indices(device, sizes, alignment):
    ids, ends = layout(SIZES[sizes], alignment, spare=5)
    check(ids, len(ends), indices=ids)


def test_indices_in_any_order(device):
    ids = torch.randint(-1, 6, (3000,), dtype=torch.int32)
    check(ids, 6, indices=ids)


@pytest.mark.parametrize(("rows", "num_sms"), [(1024, None), (8191, None), (16384, 1), (50000, 1)])
def test_runs_on_the_edges_of_the_set_up_kernels_pieces(device, rows, num_sms):
    lengths = torch.tensor([1, 31, 32, 33, 1023, 1024, 1025, 927] * 13)
    ids = (torch.arange(len(lengths)) % 5 - 1).repeat_interleave(lengths)[:rows].int()
    ids[-1] = 0  # the last run ends with the rows
    check(ids, 4, n=16, k=128, indices=torch.stack([ids, -ids], 1)[:, 0], num_sms=num_sms)


def test_mostly_padding(device):
    ids = torch.full((65536,), -1, dtype=torch.int32)
    ids[128:256], ids[-128:] = 2, 0
    check(ids, 3, k=128, indices=ids)


@pytest.mark.parametrize("expected_rows", [None, 0, 1, 512])
def test_counts_whatever_the_hint(device, expected_rows):
    counts = int32(SIZES["skewed"])
    a, b = per_row(5, 512, 256), per_block(5, 264, 256)
    output = Guarded(5, 512, 264)
    octile.grouped_gemm(a, b, out=output.out, counts=counts, expected_rows=expected_rows)
    output.check(masked_product(a, b, counts))


@pytest.mark.parametrize("max_m", [1, 16, 65])
def test_capacity_under_a_tile(device, max_m):
    counts = int32([max_m + 1000, max_m // 2, -3])
    a, b = per_row(3, max_m, 256), per_block(3, 256, 256)
    out = torch.full((3, max_m, 256), torch.nan, dtype=torch.bfloat16)
    assert_same(octile.grouped_gemm(a, b, out=out, counts=counts), masked_product(a, b, counts))


def test_counts_with_column_major_scales(device):
    counts = int32([70, 3])
    (data, scales), b = per_row(2, 72, 384), per_block(2, 128, 384)
    a = data, scales.mT.contiguous().mT
    output = Guarded(2, 72, 128)
    octile.grouped_gemm(a, b, out=output.out, counts=counts)
    output.check(masked_product(a, b, counts))


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES)
@pytest.mark.parametrize("sizes", ["few_rows", "just_past_a_tile"])
@pytest.mark.parametrize("accumulate", [False, True])
def test_epilogue(device, dtype, sizes, accumulate):
    ids, ends = layout(SIZES[sizes])
    a, b = per_row(len(ids), 128), per_block(len(ends), 256, 128)
    bias, old = integers(len(ends), 256, dtype=torch.float32), integers(len(ids), 256)
    out = old.to(dtype, copy=True)
    octile.grouped_gemm(a, b, bias, out, accumulate=accumulate, offsets=ends, out_scale=0.5)
    assert_same(out, (grouped_product(a, b, ids) + bias[ids]) / 2 + old.double() * accumulate)


@pytest.mark.parametrize("scale_columns", [1, 2])
def test_a_scale_for_each_weight_row(device, scale_columns):
    ids, ends = layout(SIZES["skewed"])
    a, (data, scales) = per_row(len(ids), 256), per_row(5, 136, 256)
    b = data, scales[..., :scale_columns]
    assert_same(octile.grouped_gemm(a, b, offsets=ends), grouped_product(a, b, ids))


@pytest.mark.parametrize(("n", "k"), [(7, 100), (129, 0), (1, 1)])
def test_ragged_n_and_k(device, n, k):
    ids, ends = layout(SIZES["skewed"], 16)
    check(ids, 5, n, k, offsets=ends, alignment=16)
    check(ids, 5, n, k, indices=ids)


@pytest.mark.parametrize("form", ["offsets", "indices", "counts"])
def test_groups_that_are_sorted_for_a_long_k(device, form):
    sizes = [10, 200, 0, 300, 130, 65, 256] * 5  # more than the scheduler reads at once
    ids, ends = layout(sizes)
    b = per_block(len(sizes), 72, 6144)
    if form == "counts":
        a, routing = per_row(len(sizes), 300, 6144), int32(sizes)
        expected = masked_product(a, b, routing)
    else:
        a, routing = per_row(len(ids), 6144), ends if form == "offsets" else ids
        expected = grouped_product(a, b, ids)
    output = Guarded(*expected.shape, dtype=torch.float32)

    def run():
        octile.grouped_gemm(a, b, out=output.out, **{form: routing})

    for plan in one_plan_of_each_kind(run)[: 20 if device == "cuda" else 1]:
        output.out.fill_(torch.nan)
        with planner.forced(plan._replace(clusters=5)):
            run()
        output.check(expected, repr(plan))


def test_column_major_experts_and_strided_routing(device):
    ids, ends = layout(SIZES["few_rows"])
    a, (data, scales) = per_row(len(ids), 256), per_block(len(ends), 136, 256)
    b = data.mT.contiguous().mT, scales
    for name, values in (("offsets", ends), ("indices", ids)):
        result = octile.grouped_gemm(a, b, **{name: values.repeat_interleave(2)[::2]})
        assert_same(result, grouped_product(a, b, ids))


@pytest.mark.parametrize("num_sms", [1, 2, 111, 131])
def test_num_sms(device, num_sms):
    ids, ends = layout([300, 5, 700], 128)
    check(ids, 3, n=1408, indices=ids, num_sms=num_sms)
    check(ids, 3, n=1408, offsets=ends, alignment=128, num_sms=num_sms)


def test_nothing_to_do(device):
    check(int32([-1] * 5), 0, offsets=int32([]))
    check(int32([-1] * 5), 0, indices=int32([0] * 5))
    check(int32([-1] * 5), 2, offsets=int32([0, 0]))
    check(int32([-1] * 5), 2, indices=int32([-1] * 5))
    check(int32([]), 2, offsets=int32([0, 0]))
    check(int32([]), 2, indices=int32([]))
    check(int32([0, 1]), 2, n=0, offsets=int32([1, 2]))


@pytest.mark.parametrize("form", ["offsets", "indices"])
@pytest.mark.parametrize("n", [256, 131])
def test_zero_padding(device, form, n):
    ids, ends = layout([5, 0, 128, 130, 1], 128, spare=200)
    a, b = per_row(len(ids), 128), per_block(5, n, 128)
    output = Guarded(len(ids), n)
    routing = {form: ends if form == "offsets" else ids, "alignment": 128, "zero_padding": True}
    octile.grouped_gemm(a, b, torch.ones(n), output.out, **routing)
    expected = grouped_product(a, b, ids) + 1
    expected[:640].nan_to_num_(0)
    output.check(expected)


def test_zero_padding_stops_at_real_rows_and_at_the_end(device):
    ids = int32([0, 0, -1, -1, 1, -1, -1])
    a, b = per_row(7, 128), per_block(2, 64, 128)
    output = Guarded(7, 64)
    octile.grouped_gemm(a, b, out=output.out, indices=ids, zero_padding=True)
    output.check(grouped_product(a, b, ids).nan_to_num(0))


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, -1.0])
@pytest.mark.parametrize("expected_rows", [4, 128])
def test_garbage_in_padding_changes_nothing(device, garbage, expected_rows):
    ids, _ = layout([4, 70, 130], 128, spare=126)
    x = torch.randn(len(ids), 256)
    b = octile.quantize(torch.randn(3, 256, 256), (128, 128))
    routing = {"indices": ids, "expected_rows": expected_rows}
    clean = octile.grouped_gemm(octile.quantize(x), b, **routing)
    x[1] = 3e38
    a = octile.quantize(x)
    a.data.view(torch.uint8)[ids < 0] = 0x7F
    a.scales[ids < 0] = garbage
    others = (ids >= 0) & (torch.arange(len(ids)) != 1)
    assert_same(octile.grouped_gemm(a, b, **routing)[others], clean[others])


def test_bad_ids_are_skipped(device):
    ids = int32([0, -7, 3, 2**31 - 1, 2, -(2**31)]).repeat_interleave(128)
    check(ids, 3, indices=ids)


@pytest.mark.parametrize(
    ("ends", "sizes"),
    [
        ([100, 50, 120], [100, 0, 20]),
        ([-5, 30, 2**31 - 1], [0, 30, 170]),
        ([250, 300, 10], [200, 0, 0]),
    ],
)
def test_bad_offsets_are_clamped(device, ends, sizes):
    ids, _ = layout(sizes, spare=200 - sum(sizes))
    check(ids, 3, offsets=int32(ends))


@pytest.mark.parametrize(
    ("form", "values", "message"),
    [
        ("indices", [0, -1, -7, 9], r"indices\[2\] is -7; it must be -1 to 2"),
        ("indices", [0, 3, 0, 0], r"indices\[1\] is 3"),
        ("offsets", [3, 2, 9], r"offsets\[1\] is 2; it must be 3 to 4"),
        ("offsets", [1, 2, 5], r"offsets\[2\] is 5"),
        ("counts", [4, 5, -1], r"counts\[1\] is 5; it must be 0 to 4"),
    ],
)
def test_check_routing_names_the_first_bad_entry(device, form, values, message):
    a = per_row(3, 4, 128) if form == "counts" else per_row(4, 128)
    with pytest.raises(ValueError, match=message):
        octile.grouped_gemm(a, per_block(3, 8, 128), check_routing=True, **{form: int32(values)})


def test_check_routing_names_a_bad_row_to_gather(device):
    a, b, ends = per_row(3, 128), per_block(1, 8, 128), int32([4])
    octile.grouped_gemm(a, b, offsets=ends, gather=int32([2, -1, 0, 2]), check_routing=True)
    with pytest.raises(ValueError, match=r"gather\[1\] is 3; it must be -1 to 2"):
        octile.grouped_gemm(a, b, offsets=ends, gather=int32([2, 3, 0, 2]), check_routing=True)


def test_what_cannot_be_gathered(device):
    a, b, one = per_row(3, 128), per_block(1, 8, 128), int32([1])
    with pytest.raises(ValueError, match="got gather as well as counts"):
        octile.grouped_gemm((a[0][None], a[1][None]), b, counts=one, gather=one)
    with pytest.raises(ValueError, match="gather has dtype int64"):
        octile.grouped_gemm(a, b, offsets=one, gather=one.long())
    with pytest.raises(ValueError, match=r"gather reaches 2\^35 elements"):
        octile.grouped_gemm(a[0][:1].expand(2**29, -1), b, offsets=one, gather=one)


def test_check_routing_knows_the_alignment(device):
    a, b = per_row(200, 128), per_block(2, 8, 128)
    with pytest.raises(ValueError, match=r"offsets\[1\] is 120, .* starts at 128"):
        octile.grouped_gemm(a, b, offsets=int32([100, 120]), alignment=128, check_routing=True)


def test_check_routing_passes_good_routing(device):
    ids, ends = layout(SIZES["few_rows"], 16)
    check(ids, len(ends), indices=ids, check_routing=True)
    check(ids, len(ends), offsets=ends, alignment=16, check_routing=True)


def test_weights_past_2_to_the_31(device):
    data = torch.empty(64, 14336, 4096, dtype=E4M3)
    last = per_block(14336, 4096)
    data[-1] = last[0]
    a = per_row(5, 4096)
    b = data, last[1].expand(64, -1, -1)
    result = octile.grouped_gemm(a, b, offsets=int32([0] * 63 + [5]))
    assert_same(result, product(a, last))
