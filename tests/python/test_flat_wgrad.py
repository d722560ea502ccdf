"""Flat groups along K, which a GPU reads where they lie if their lengths are multiples of 16."""

import pytest
import torch

import octile
from deep_gemm_support import flat, stacked
from octile._runtime import planner
from octile.compat import deep_gemm
from oracle import E4M3, blocks, product
from support import Guarded, assert_same, int32, integers, one_plan_of_each_kind, per_row

LENGTHS = {
    "whole_blocks": [256, 0, 128, 384, 0],
    "sixteens": [0, 144, 16, 0, 368, 128],
    "last_is_ragged": [128, 256, 130],
    "ragged": [130, 0, 1, 384, 7, 254],
}


def between_nans(data, skipped=256):
    memory = torch.full((skipped + len(data) + 256,), 0xFF, dtype=torch.uint8).view(E4M3)
    return memory[skipped:-256].copy_(data)


def flat_case(m, n, ks):
    """Both operands, with NaN around their data, and the products."""
    a, b = ([per_row(rows, k) for k in ks] for rows in (m, n))
    expected = torch.stack([product(*pair) for pair in zip(a, b, strict=True)])
    return *((between_nans(data), scales) for data, scales in (flat(a), flat(b))), expected


def ends_of(ks):
    return int32(ks).cumsum(0).int()


def plan_with_maps(run):
    """Small products may get a kernel that takes only copies."""
    run()
    return next(p for p in planner.candidates() if planner.kernels()[p.kernel].layout == "outer")


def check_with_maps(a, b, ends, expected, **options):
    output = Guarded(*expected.shape, dtype=torch.float32)

    def run():
        octile.grouped_wgrad(a, b, out=output.out.fill_(torch.nan), offsets=ends, **options)

    with planner.forced(plan_with_maps(run)):
        run()
    output.check(expected)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(("m", "n"), [(325, 456), (7, 129)])
def test_every_kernel_and_cluster_shape(device, m, n, lengths):
    a, b, expected = flat_case(m, n, LENGTHS[lengths])
    ends, old = ends_of(LENGTHS[lengths]), integers(*expected.shape, dtype=torch.float32)
    output = Guarded(*expected.shape, dtype=torch.float32)

    def run():
        octile.grouped_wgrad(a, b, out=output.out.copy_(old), accumulate=True, offsets=ends)

    for plan in one_plan_of_each_kind(run):
        # With few clusters, each meets one group after another.
        with planner.forced(plan._replace(clusters=3)):
            run()
        output.check(expected + old, f"under {plan}")


@pytest.mark.parametrize("num_sms", [None, 3])
@pytest.mark.parametrize("unit", [16, 128])
def test_many_groups(device, unit, num_sms):
    ks = [group % 4 * unit for group in range(200)]
    a, b, expected = flat_case(24, 40, ks)
    check_with_maps(a, b, ends_of(ks), expected, num_sms=num_sms)


def test_one_ragged_group_among_many(device):
    ks = [16] * 70 + [5, 11] + [32] * 30
    a, b, expected = flat_case(24, 40, ks)
    check_with_maps(a, b, ends_of(ks), expected)


def test_more_maps_than_the_copies_have_room_for(device):
    ks = [0] * 40 + [16] + [0] * 40
    a, b, expected = flat_case(2, 3, ks)
    check_with_maps(a, b, ends_of(ks), expected)


@pytest.mark.parametrize("skipped", [1, 4, 8, 15])
@pytest.mark.parametrize("lengths", ["whole_blocks", "ragged"])
def test_unaligned_data(device, lengths, skipped):
    a, b, expected = flat_case(300, 260, LENGTHS[lengths])
    check_with_maps(a, (between_nans(b[0], skipped), b[1]), ends_of(LENGTHS[lengths]), expected)


def test_a_groups_last_block_is_not_filled_from_the_next_row(device):
    a, b, expected = flat_case(200, 136, [16, 144])
    a[0].view(torch.uint8)[16:32] = 0x7F  # NaN, in row 1 of the first group
    expected[0, 1] = torch.nan
    check_with_maps(a, b, ends_of([16, 144]), expected)


@pytest.mark.parametrize("ends", [[-16, 2**31 - 16, 32], [-4, 2**31 - 1, 7], [0, 256, 256]])
@pytest.mark.parametrize("k", [256, 144])
def test_bad_offsets_stay_in_bounds(device, k, ends):
    a, b, expected = flat_case(200, 136, [0, k, 0])
    check_with_maps(a, b, int32(ends), expected)


def check_repeatedly(device, size, *all_ks, **options):
    """The calls take turns in the same scratch memory, where TMA may remember the last's maps."""
    cases = [(*flat_case(size, size, ks), ends_of(ks)) for ks in all_ks]
    out, wrong = torch.empty(cases[0][2].shape), torch.zeros((), dtype=torch.int64)
    for _ in range(500 // len(cases) if device == "cuda" else 1):
        for a, b, expected, ends in cases:
            octile.grouped_wgrad(a, b, out=out.fill_(torch.nan), offsets=ends, **options)
            wrong += (out != expected).sum()
    assert wrong == 0


@pytest.mark.parametrize("num_sms", [None, 1, 2, 111, 131])
def test_no_cluster_spans_two_groups(device, num_sms):
    check_repeatedly(device, 1408, [384, 256], num_sms=num_sms)


def test_short_groups_in_quick_succession(device):
    check_repeatedly(device, 2048, [256, 128, 128, 256], [128, 256, 256, 128])


def test_calls_back_to_back_keep_their_own_maps(device):
    all_ks = [[256, 128, 128], [128, 0, 384], [100, 250, 128], [16, 240, 128]]
    cases = [(*flat_case(520, 392, ks), ends_of(ks)) for ks in all_ks]
    turns = cases * (25 if device == "cuda" else 1)
    outs = torch.full((len(turns), 3, 520, 392), torch.nan)
    a, b, _, ends = cases[0]
    with planner.forced(
        plan_with_maps(lambda: octile.grouped_wgrad(a, b, out=outs[0].clone(), offsets=ends))
    ):
        for out, (a, b, _, ends) in zip(outs, turns, strict=True):
            octile.grouped_wgrad(a, b, out=out, offsets=ends)
    for out, (_, _, expected, _) in zip(outs, turns, strict=True):
        assert_same(out, expected)


def test_the_devices_lengths_overrule_the_hosts(device):
    """On a GPU they change between the replays of a graph."""
    host_ks = [256, 128, 384]
    a, b, _ = flat_case(325, 456, host_ks)
    lengths, output = int32(host_ks), Guarded(3, 325, 456, dtype=torch.float32)

    def run():
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, output.out, host_ks, lengths)

    with planner.forced(plan_with_maps(run)):
        replay = run
        if device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                run()
            replay = graph.replay
        for ks in ([128, 512, 128], [100, 129, 300], [0, 768, 0], [16, 0, 400], [0, 0, 0], host_ks):
            *operands, expected = flat_case(325, 456, ks)
            for (data, scales), (new_data, new_scales) in zip((a, b), operands, strict=True):
                data.view(torch.uint8).fill_(0xFF)[: len(new_data)] = new_data.view(torch.uint8)
                scales.fill_(torch.nan)[:, : sum(map(blocks, ks))] = new_scales
            lengths.copy_(int32(ks))
            output.out.fill_(torch.nan)
            replay()
            output.check(expected, f"with lengths {ks}")


@pytest.mark.parametrize(("m", "n"), [(16, 400), (272, 136)])
def test_data_with_k_first(device, m, n):
    """These are transposed instead: by vectors, where the rows are a multiple of 16."""
    ks = [256, 0, 128]
    a, b = ([per_row(rows, k) for k in ks] for rows in (m, n))
    output = Guarded(3, m, n, dtype=torch.float32)
    deep_gemm.k_grouped_fp8_gemm_tn_contiguous(stacked(a), stacked(b), output.out, ks, int32(ks))
    output.check(torch.stack([product(*pair) for pair in zip(a, b, strict=True)]))
