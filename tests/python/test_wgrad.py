"""Weight gradients: 1x128 scales on both sides, and groups along K."""

import pytest
import torch

import octile
from octile._runtime import planner
from oracle import blocks, product
from support import Guarded, assert_near, assert_same, int32, integers, per_row


def padded_groups(rows, ks, spare=128):
    """Each group starts on a multiple of 128 and is padded with zeros. NaN follows the last."""
    parts = [per_row(rows, blocks(k) * 128) for k in ks]
    for (data, _), k in zip(parts, ks, strict=True):
        data.view(torch.uint8)[:, k:] = 0
    tail = torch.full((rows, spare), torch.nan)
    data = torch.cat([data.float() for data, _ in parts] + [tail], 1).to(parts[0][0].dtype)
    return (data, torch.cat([scales for _, scales in parts] + [tail[:, ::128]], 1)), parts


def grouped_case(m, n, ks):
    (a, a_parts), (b, b_parts) = padded_groups(m, ks), padded_groups(n, ks)
    expected = torch.stack([product(*pair) for pair in zip(a_parts, b_parts, strict=True)])
    return a, b, int32(ks).cumsum(0).int(), expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(576, 1000, 400), (7, 129, 1368), (64, 128, 8192)])
def test_dense(device, m, n, k, dtype, accumulate):
    a, b = per_row(m, k), per_row(n, k)
    output, old = Guarded(m, n, dtype=dtype), integers(m, n, dtype=dtype)
    output.out.copy_(old)
    octile.gemm(a, b, out=output.out, accumulate=accumulate)
    output.check(product(a, b) + old * accumulate)


def test_a_small_output_splits_k(device):
    octile.gemm(per_row(128, 16384), per_row(128, 16384))
    assert planner.last_plan().k_splits > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("m", "n"), [(200, 392), (7, 129)])
def test_groups_of_any_length(device, m, n, dtype, accumulate):
    a, b, ends, expected = grouped_case(m, n, [130, 0, 1, 384, 0])
    output, old = Guarded(5, m, n, dtype=dtype), integers(5, m, n, dtype=dtype)
    output.out.copy_(old)
    octile.grouped_wgrad(a, b, out=output.out, accumulate=accumulate, offsets=ends)
    output.check(expected + old * accumulate)


@pytest.mark.parametrize("ks", [[130, 0, 1, 384, 0], [256, 128], [0, 0], [3] * 40])
def test_flat_groups(device, ks):
    parts = [(per_row(200, k), per_row(137, k)) for k in ks]
    a, b = (
        (torch.cat([data.flatten() for data, _ in side]), torch.cat([s for _, s in side], 1))
        for side in zip(*parts, strict=True)
    )
    output = Guarded(len(ks), 200, 137, dtype=torch.float32)
    ends = int32(ks).cumsum(0).int()
    octile.grouped_wgrad(a, b, out=output.out, offsets=ends)
    output.check(torch.stack([product(*pair) for pair in parts]))
    if any(ks):
        with pytest.raises(ValueError, match=r"they must have M \* K and N \* K"):
            octile.grouped_wgrad((a[0][1:], a[1]), b, out=output.out, offsets=ends)


def test_many_groups(device):
    a, b, ends, expected = grouped_case(16, 24, [group % 3 * 70 for group in range(100)])
    assert_same(octile.grouped_wgrad(a, b, offsets=ends), expected)


def test_nothing_to_do(device):
    a, b = per_row(8, 0), per_row(16, 0)
    assert octile.grouped_wgrad(a, b, offsets=int32([])).shape == (0, 8, 16)
    assert_same(octile.grouped_wgrad(a, b, offsets=int32([0, 0])), torch.zeros(2, 8, 16))


@pytest.mark.parametrize("k", [128, 256])
def test_empty_groups_never_meet_a_scale(device, k):
    operand = integers(200, k), torch.full((200, k // 128), torch.nan)
    ends = int32([0, 0])
    assert_same(octile.grouped_wgrad(operand, operand, offsets=ends), torch.zeros(2, 200, 200))
    out = torch.full((2, 200, 200), 1e-40)
    octile.grouped_wgrad(operand, operand, out=out, accumulate=True, offsets=ends)
    assert_same(out, torch.full_like(out, 1e-40))


def test_bad_offsets_stay_in_bounds(device):
    a, b = per_row(8, 256), per_row(16, 256)
    result = octile.grouped_wgrad(a, b, offsets=int32([-4, 2**31 - 1, 7]))
    assert_same(result, product(a, b) * torch.tensor([0, 1, 0])[:, None, None])


def check_repeatedly(device, size, ks, **options):
    a, b, ends, expected = grouped_case(size, size, ks)
    expected, out = expected.float(), torch.empty(expected.shape)
    wrong = torch.zeros((), dtype=torch.int64)
    for _ in range(500 if device == "cuda" else 1):
        octile.grouped_wgrad(a, b, out=out.fill_(torch.nan), offsets=ends, **options)
        wrong += (out != expected).sum()
    assert wrong == 0


@pytest.mark.parametrize("num_sms", [None, 1, 2, 111, 131])
def test_no_cluster_spans_two_groups(device, num_sms):
    check_repeatedly(device, 1408, [384, 256], num_sms=num_sms)


def test_short_groups_in_quick_succession(device):
    check_repeatedly(device, 2048, [256, 128, 128, 256])


@pytest.mark.parametrize("tiles", [1, 3, 5, 7])
def test_odd_tile_counts_with_every_cluster_shape(device, tiles):
    a, b, ends, expected = grouped_case(128 * tiles, 128 * tiles, [384, 256])
    octile.grouped_wgrad(a, b, offsets=ends)
    plan = planner.last_plan()
    for rows, cols in ((1, 1), (2, 1), (1, 2)):
        with planner.forced(plan._replace(cluster_rows=rows, cluster_cols=cols, clusters=7)):
            assert_same(octile.grouped_wgrad(a, b, offsets=ends), expected)


@pytest.mark.parametrize("size", [1.0, 1e-10, 1e-25])
def test_small_gradients_keep_their_digits(device, size):
    gradient, x, ends = torch.randn(300, 40) * size, torch.randn(300, 24), int32([100, 300])
    operands = (octile.quantize_transposed(each, offsets=ends) for each in (gradient, x))
    actual = octile.grouped_wgrad(*operands, offsets=ends, out_dtype=torch.float32)
    # Rounding both operands to e4m3 costs 0.037.
    assert_near(actual[1], gradient[100:].double().T @ x[100:].double(), 0.045)


def test_operands_that_were_not_laid_out_in_groups(device):
    def wgrad(rows, **options):
        x = octile.quantize_transposed(torch.randn(rows, 8))
        octile.grouped_wgrad(x, x, offsets=int32([100, rows]), **options)

    with pytest.raises(ValueError, match=r"K = 300, so their groups are not padded .* offsets="):
        wgrad(300)
    with pytest.raises(ValueError, match="padded groups reach to 512 but K = 384"):
        wgrad(384, check_routing=device == "cuda")
