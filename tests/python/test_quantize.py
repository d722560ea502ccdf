"""The quantizers, to the bit."""

import pytest
import torch

import octile
import oracle
from oracle import E4M3
from support import Guarded, assert_same, int32, per_block, per_row

INPUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def varied(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()).to(dtype)


def assert_same_pair(actual, expected):
    assert_same(actual[1], expected[1], "in the scales")
    assert_same(actual[0], expected[0])


@pytest.mark.parametrize("dtype", INPUT_DTYPES)
@pytest.mark.parametrize("block_rows", [1, 128])
@pytest.mark.parametrize("shape", [(1, 1), (7, 100), (256, 384), (129, 1368), (3, 130, 136)])
def test_matches_the_oracle(device, dtype, block_rows, shape):
    x, block = varied(*shape, dtype=dtype), (block_rows, 128)
    expected, expected_transpose = oracle.quantize(x, block_rows), oracle.quantize(x.mT, block_rows)
    result = octile.quantize(x, block)
    assert all(part.is_contiguous() for part in result)
    assert_same_pair(result, expected)
    assert_same_pair(octile.quantize(x.mT, block), expected_transpose)
    assert_same_pair(octile.quantize_transposed(x, block), expected_transpose)
    both = octile.quantize_with_transpose(x, block)
    assert_same_pair(both[0], expected)
    assert_same_pair(both[1], expected_transpose)


@pytest.mark.parametrize("floor", [1e-4, 1e-10, 0])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_options(device, floor, power_of_two):
    x = varied(40, 256) * torch.logspace(-14, 3, 40)[:, None].bfloat16()
    x[5] = 448
    result = octile.quantize(x, amax_floor=floor, power_of_two=power_of_two)
    assert_same_pair(result, oracle.quantize(x, 1, floor, power_of_two))


@pytest.mark.parametrize(
    "view",
    [
        lambda: varied(9, 300)[:, 3:259],
        lambda: varied(9, 512)[:, ::2],
        lambda: varied(1, 256).expand(9, 256),
        lambda: varied(5, 4, 192)[..., :128].transpose(0, 1),
        lambda: varied(4, 5, 6, 7, 128)[:3, 1:4, ::2, :5],
    ],
)
def test_views(device, view):
    x = view()
    assert_same_pair(octile.quantize(x), oracle.quantize(x))


def test_a_vector(device):
    x = varied(1, 200)
    assert_same_pair(octile.quantize(x[0]), [part[0] for part in oracle.quantize(x)])


@pytest.mark.parametrize("margin", [16, 3])
def test_into_given_tensors(device, margin):
    x = varied(130, 200)
    data, scales = (
        Guarded(130, 200, dtype=E4M3, margin=margin),
        Guarded(2, 130, dtype=torch.float32),
    )
    octile.quantize(x, out=(data.out, scales.out.T))
    data.check(oracle.quantize(x)[0])
    scales.check(oracle.quantize(x)[1].T)


@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (0, 3, 128)])
def test_empty(device, shape):
    result, transposed = octile.quantize_with_transpose(torch.zeros(shape))
    assert transposed.data.shape == result.data.mT.shape
    assert octile.dequantize(octile.quantize(torch.zeros(shape))).shape == shape


@pytest.mark.parametrize("floor", [1e-4, 0])
@pytest.mark.parametrize("block_rows", [1, 128])
def test_extremes_stay_in_their_block(device, floor, block_rows):
    largest = torch.finfo(torch.bfloat16).max
    x = torch.tensor([0, 1e-38, largest, 1, 1, 1]).bfloat16().repeat_interleave(128).repeat(2, 1)
    x[0, 3 * 128], x[0, 4 * 128 + 77] = torch.inf, torch.nan
    quantized = octile.quantize(x, (block_rows, 128), amax_floor=floor)
    back = octile.dequantize(quantized).reshape(2, 6, 128)
    assert (back[:, 0] == 0).all()
    assert ((back[:, 1] >= 0) & (back[:, 1] < 2e-38)).all()
    assert (back[:, 2] == largest).all()
    assert not back[0, 3, 0].isfinite()
    assert back[0, 4, 77].isnan()
    assert (back[:, 5] == 1).all()
    assert block_rows == 128 or (back[1, 3:] == 1).all()


def test_counts_skip_unused_rows(device):
    x, counts = varied(4, 200, 256), int32([130, 0, 999, -1])
    unused = torch.arange(200) >= counts[:, None]
    expected = [part.float() for part in oracle.quantize(x)]
    outputs = Guarded(4, 200, 256, dtype=E4M3), Guarded(4, 200, 2, dtype=torch.float32)
    octile.quantize(x, counts=counts, out=tuple(output.out for output in outputs))
    for output, values in zip(outputs, expected, strict=True):
        output.check(values.masked_fill(unused[..., None], torch.nan))


@pytest.mark.parametrize("sizes", [[130, 0, 1, 256, 77], [0, 0], [1] * 70])
def test_blocks_restart_at_each_group(device, sizes):
    x = varied(sum(sizes) + 3, 200)
    direct, transposed = octile.quantize_with_transpose(x, offsets=int32(sizes).cumsum(0).int())
    pad = torch.nn.functional.pad
    padded = torch.cat([pad(rows, (0, 0, 0, -len(rows) % 128)) for rows in x[:-3].split(sizes)])
    assert transposed.data.shape[1] >= len(padded)
    used = transposed.data[:, : len(padded)], transposed.scales[:, : len(padded) // 128]
    assert_same_pair(used, oracle.quantize(padded.T))
    assert_same_pair([part[:-3] for part in direct], [part[:-3] for part in oracle.quantize(x)])


@pytest.mark.parametrize("dtype", INPUT_DTYPES)
@pytest.mark.parametrize("scaling", [per_row, per_block])
@pytest.mark.parametrize("shape", [(7, 100), (130, 256), (2, 130, 136)])
def test_dequantize(device, dtype, scaling, shape):
    x = scaling(*shape)
    assert_same(octile.dequantize(x, out_dtype=dtype), oracle.values(x))
    output = Guarded(*shape, dtype=dtype, margin=1)
    octile.dequantize((x[0], x[1].to(torch.float8_e8m0fnu)), out=output.out)
    output.check(oracle.values(x))


def test_past_2_to_the_31(gpu):
    x = torch.zeros(65536, 34816, dtype=torch.bfloat16)
    x[-128:] = varied(128, 34816)
    direct, transposed = octile.quantize_with_transpose(x)
    expected = oracle.quantize(x[-128:])
    assert_same_pair([part[-128:] for part in direct], expected)
    assert_same_pair(
        (transposed.data[:, -128:], transposed.scales[:, -1:]), oracle.quantize(x[-128:].T)
    )
    assert_same(octile.dequantize(direct, out=x)[-128:], oracle.values(expected))
