"""The dense product: shapes, scales and what the epilogue can do."""

import pytest
import torch

import octile
from octile._runtime import planner
from oracle import E4M3, product
from support import (
    OUTPUT_DTYPES,
    Guarded,
    assert_same,
    integers,
    per_block,
    per_row,
    powers_of_two,
)


def check(a, b, dtype=torch.float32, **options):
    expected = product(a, b)
    output = Guarded(*expected.shape, dtype=dtype)
    assert octile.gemm(a, b, out=output.out, **options) is output.out
    output.check(expected)


@pytest.mark.parametrize("m", [1, 7, 16, 33, 64, 65, 129, 300, 1030])
@pytest.mark.parametrize("n", [1, 7, 129, 576])
def test_ragged_m_and_n(device, m, n):
    check(per_row(m, 384), per_block(n, 384), torch.bfloat16)


@pytest.mark.parametrize("k", [1, 16, 100, 136, 1368, *range(128, 128 * 18, 128)])
@pytest.mark.parametrize("m", [5, 200])
def test_any_k(device, m, k):
    check(per_row(m, k), per_block(136, k))


@pytest.mark.parametrize("scaling", [per_block, per_row])
def test_very_long_k(device, scaling):
    check(per_row(128, 262144), scaling(128, 262144))


@pytest.mark.parametrize(("m", "n"), [(0, 8), (8, 0), (0, 0)])
def test_empty_output(device, m, n):
    assert octile.gemm(per_row(m, 256), per_block(n, 256)).shape == (m, n)
    assert octile.gemm(per_row(0, 3, 256), per_block(n, 256)).shape == (0, 3, n)


@pytest.mark.parametrize("m", [3, 300])
def test_k_of_zero(device, m):
    a, b = per_row(m, 0), per_block(256, 0)
    check(a, b)
    check(a, (b[0], torch.full((256, 1), torch.nan)))
    bias = integers(256, dtype=torch.float32)
    assert_same(octile.gemm(a, b, bias=bias), bias.expand(m, 256))
    out = torch.full((m, 256), 5.0)
    assert (octile.gemm(a, b, out=out, accumulate=True) == 5).all()


def test_default_output(device):
    result = octile.gemm(per_row(3, 128), per_block(8, 128))
    assert (result.dtype, result.device.type) == (torch.bfloat16, device)
    assert result.is_contiguous()


SCALINGS = {
    "1x128": per_row,
    "128x128": per_block,
    "row": lambda rows, k: (integers(rows, k), powers_of_two(rows, 1)),
    "k_block": lambda rows, k: (integers(rows, k), powers_of_two(1, k // 128)),
    "tensor": lambda rows, k: (integers(rows, k), torch.tensor(0.5)),
    "none": lambda rows, k: (integers(rows, k), None),
}


@pytest.mark.parametrize("m", [7, 700])
@pytest.mark.parametrize("a_scaling", SCALINGS)
@pytest.mark.parametrize("b_scaling", SCALINGS)
def test_every_pair_of_scalings(device, m, a_scaling, b_scaling):
    check(SCALINGS[a_scaling](m, 384), SCALINGS[b_scaling](400, 384))


def test_a_bare_tensor_has_no_scales(device):
    a, b = integers(5, 256), integers(24, 256)
    assert_same(octile.gemm(a, b), product((a, None), (b, None)))


def test_scales_are_used_as_given(device):
    operand = torch.ones(8, 128).to(E4M3), torch.full((8, 1), 1.5)
    assert (octile.gemm(operand, operand) == 288).all()


@pytest.mark.parametrize("m", [4, 256])
@pytest.mark.parametrize("pair", [(0, 0), (1e-23, 1e-23), (1e-40, 1), (1e-30, 1e8), (1e8, 1e-30)])
def test_tiny_scales(device, m, pair):
    a = integers(m, 256), torch.tensor(pair).float().expand(m, 2)
    b = integers(128, 256), torch.tensor([pair]).float()
    result = octile.gemm(a, b, out_dtype=torch.float32)
    torch.testing.assert_close(result.double(), product(a, b), rtol=1e-6, atol=1e-37)


def test_e8m0_extremes(device):
    scales = torch.tensor([[0], [127], [240], [255]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    result = octile.gemm(
        (torch.ones(4, 128).to(E4M3), scales), torch.ones(8, 128).to(E4M3), out_dtype=torch.float32
    )
    assert_same(result[:, 0], torch.tensor([2.0**-120, 128, 2.0**120, torch.nan]))


def test_every_e4m3_value(device):
    data = torch.arange(256, dtype=torch.uint8).view(E4M3).reshape(256, 1)
    result = octile.gemm(data, torch.ones(1, 1).to(E4M3), out_dtype=torch.float32)
    assert_same(result, data.float())


@pytest.mark.parametrize("m", [9, 400])
@pytest.mark.parametrize("dtype", OUTPUT_DTYPES)
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("n", [512, 131])
def test_epilogue_rounds_once(device, m, n, dtype, accumulate):
    a, b = per_row(m, 256), per_block(n, 256)
    bias = integers(n, dtype=torch.bfloat16) / 8
    old = (integers(m, n, dtype=torch.float32) * 16).to(dtype)
    output = Guarded(m, n, dtype=dtype)
    output.out.copy_(old)
    octile.gemm(a, b, bias, output.out, accumulate=accumulate, out_scale=0.5)
    output.check((product(a, b) + bias.double()) / 2 + old.double() * accumulate)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_bias_types_and_strides(device, dtype):
    a, b = per_row(70, 128), per_block(200, 128)
    bias = integers(200, 3, dtype=dtype)[:, 1]
    assert_same(octile.gemm(a, b, bias, out_dtype=torch.float32), product(a, b) + bias.double())


def test_out_scale_on_the_device(device):
    a, b = per_row(70, 128), per_block(200, 128)
    result = octile.gemm(a, b, out_dtype=E4M3, out_scale=torch.tensor([0.125]))
    assert_same(result, product(a, b) / 8)


def test_e4m3_output_saturates(device):
    a = torch.tensor([[448.0], [-448.0]]).expand(2, 128).to(E4M3)
    assert octile.gemm(a, a, out_dtype=E4M3).float().tolist() == [[448, -448], [-448, 448]]


@pytest.mark.parametrize("m", [3, 520])
@pytest.mark.parametrize("splits", [(128, 64, 128), (24, 8, 8), (5, 3, 2), (0, 16, 64), (64, 8, 0)])
def test_head_splits(device, m, splits):
    left, gap, right = splits
    a, b = per_row(m, 256), per_block(3 * (left + right), 256)
    heads = product(a, b).reshape(m, 3, -1)
    untouched = heads.new_full((m, 3, gap), torch.nan)
    expected = torch.cat([heads[..., :left], untouched, heads[..., left:]], -1).flatten(1)
    output = Guarded(*expected.shape)
    octile.gemm(a, b, out=output.out, head_splits=splits)
    output.check(expected)
    assert octile.gemm(a, b, head_splits=splits).shape == expected.shape


@pytest.mark.parametrize("num_sms", [1, 2, 3, 111, 131, 1000])
@pytest.mark.parametrize("m", [4, 1408])
def test_num_sms(device, m, num_sms):
    check(per_row(m, 384), per_block(1408, 384), num_sms=num_sms)
    plan = planner.last_plan()
    assert plan.clusters * plan.cluster_rows * plan.cluster_cols * plan.k_splits <= num_sms


@pytest.mark.parametrize("options", [{"pdl": False}, {"constant_weights": True}])
@pytest.mark.parametrize(("m", "k"), [(4, 128), (4, 4096), (600, 1024), (4, 100)])
def test_launch_options(device, m, k, options):
    check(per_row(m, k), per_block(640, k), **options)


@pytest.mark.parametrize(
    ("batch", "m", "n"), [(1, 5, 40), (3, 70, 200), (130, 4, 128), (2, 600, 384)]
)
def test_batched(device, batch, m, n):
    a, b = per_row(batch, m, 256), per_block(batch, n, 256)
    check(a, b)
    bias = integers(batch, n, dtype=torch.float32)
    assert_same(octile.gemm(a, b, bias), product(a, b) + bias[:, None].double())


@pytest.mark.parametrize("tokens", [5, 300])
def test_batched_over_heads(device, tokens):
    a = tuple(part.transpose(0, 1) for part in per_row(tokens, 4, 256))
    b = per_block(4, 128, 256)
    out = torch.full((tokens, 4, 128), torch.nan, dtype=torch.bfloat16)
    octile.gemm(a, b, out=out.transpose(0, 1))
    assert_same(out, product(a, b).transpose(0, 1))
