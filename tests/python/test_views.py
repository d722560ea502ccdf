"""Tensors are taken as they are, in any strides."""

import pytest
import torch

import octile
from oracle import E4M3, product
from support import Guarded, assert_same, integers, per_block, per_row, powers_of_two, rows_of

SCALE_LAYOUTS = {
    "column_major": lambda s: s.T.contiguous().T,
    "padded": lambda s: s.new_zeros(s.shape[1], s.shape[0] + 5).T[: len(s)].copy_(s),
    "every_other": lambda s: s.repeat_interleave(2, 1)[:, ::2],
    "e8m0": lambda s: s.to(torch.float8_e8m0fnu),
    "e8m0_column_major": lambda s: s.T.contiguous().to(torch.float8_e8m0fnu).T,
}


def normal(rows, k, block_rows):
    return octile.quantize(torch.randn(rows, k), (block_rows, 128), power_of_two=True)


@pytest.mark.parametrize("m", [7, 500])
@pytest.mark.parametrize("layout", SCALE_LAYOUTS)
@pytest.mark.parametrize("b_rows", [1, 128])
def test_scale_layouts_give_the_same_bits(device, m, layout, b_rows):
    a, b = normal(m, 384, 1), normal(384, 384, b_rows)
    relaid = [(data, SCALE_LAYOUTS[layout](scales)) for data, scales in (a, b)]
    expected = octile.gemm(a, b, out_dtype=torch.float32)
    assert_same(octile.gemm(*relaid, out_dtype=torch.float32), expected)
    assert_same(octile.gemm(a, relaid[1], out_dtype=torch.float32), expected)


def test_expanded_scales_give_the_same_bits(device):
    a = normal(7, 384, 1).data, torch.rand(7, 1).expand(7, 3)
    b = normal(384, 384, 1).data, torch.rand(1, 3).expand(3, 3)
    copies = [(data, scales.contiguous()) for data, scales in (a, b)]
    assert_same(*(octile.gemm(*pair, out_dtype=torch.float32) for pair in ((a, b), copies)))


DATA_LAYOUTS = {
    "column_slice": lambda rows, k: integers(rows, k + 64)[:, :k],
    "odd_row_stride": lambda rows, k: integers(rows, k + 3)[:, :k],
    "off_by_one": lambda rows, k: integers(rows * k + 1)[1:].view(rows, k),
    "column_major": lambda rows, k: integers(k, rows).T,
    "every_other_column": lambda rows, k: integers(rows, 2 * k)[:, ::2],
    "one_row_expanded": lambda rows, k: integers(1, k).expand(rows, k),
    "overlapping_rows": lambda rows, k: integers(rows * 16 + k).as_strided((rows, k), (16, 1)),
}


@pytest.mark.parametrize("m", [5, 200])
@pytest.mark.parametrize("layout", DATA_LAYOUTS)
def test_data_layouts(device, m, layout):
    a, b = per_row(m, 256), per_block(200, 256)
    odd_a, odd_b = (DATA_LAYOUTS[layout](m, 256), a[1]), (DATA_LAYOUTS[layout](200, 256), b[1])
    for left, right in ((odd_a, b), (a, odd_b), (odd_a, odd_b)):
        assert_same(octile.gemm(left, right), product(left, right))


def test_bytes_beside_a_ragged_k_are_not_read(device):
    memory = torch.full((40, 256), 0x7F, dtype=torch.uint8).view(E4M3)
    data = memory[:, :136].copy_(integers(40, 136))
    assert_same(octile.gemm(data, data), product((data, None), (data, None)))


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("margin", [0, 1, 4, 16])
def test_out_as_a_column_slice(device, m, margin):
    a, b = per_row(m, 128), per_block(256, 128)
    output = Guarded(m, 256, margin=margin)
    octile.gemm(a, b, out=output.out)
    output.check(product(a, b))


def test_column_major_out(device):
    a, b = per_row(150, 128), per_block(136, 128)
    output = Guarded(136, 150)
    octile.gemm(a, b, out=output.out.T)
    output.check(product(a, b).T)


def test_out_beside_an_input_in_one_buffer(device):
    memory = integers(20, 384)
    a, b = (memory[:, :128], None), per_block(256, 128)
    assert_same(octile.gemm(a, b, out=memory[:, 128:]), product(a, b))


@pytest.mark.parametrize("leading", [(), (2, 3), (4, 1), (2, 1, 3, 5)])
def test_leading_dimensions(device, leading):
    a, b = per_row(*leading, 256), per_block(40, 256)
    assert_same(octile.gemm(a, b), product(a, b))


def test_leading_dimensions_with_block_scales(device):
    a, b = per_block(3, 130, 256), per_block(40, 256)
    assert_same(octile.gemm(a, b), product(a, b))


def test_sequence_and_heads_swapped(device):
    a = integers(9, 4, 192)[..., :128].transpose(0, 1), powers_of_two(4, 9, 1)
    b = per_block(40, 128)
    assert_same(octile.gemm(a, b), product(a, b))


@pytest.mark.parametrize("k", [128, 100])
def test_leading_dimensions_that_cannot_be_merged(device, k):
    a = rows_of(per_row(4, 5, 6, 7, k), (slice(3), slice(1, 4), slice(0, 6, 2), slice(5)))
    b = per_block(24, k)
    assert_same(octile.gemm(a, b), product(a, b))


def test_row_strides_past_2_to_the_31(device):
    stride = 2**30 + 128
    data = torch.empty(2 * stride + 128, dtype=E4M3).as_strided((3, 128), (stride, 1))
    a = data.copy_(integers(3, 128)), powers_of_two(3, 1)
    b = per_block(128, 128)
    out = torch.empty(2 * stride + 128, dtype=torch.bfloat16).as_strided((3, 128), (stride, 1))
    assert_same(octile.gemm(a, b, out=out), product(a, b))
    assert_same(octile.gemm(b, a), product(b, a))
