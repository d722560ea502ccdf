"""The DeepGEMM layer's casts, scale layouts and rounding."""

import pytest
import torch

import oracle
from deep_gemm_support import flipped
from octile.compat import deep_gemm
from support import assert_same, int32, per_block, per_row

pytestmark = pytest.mark.usefixtures("fresh_deep_gemm")


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_casts(device, use_ue8m0):
    x = torch.randn(130, 300).bfloat16()
    x[:128, :128] *= 1e-6  # under the floor
    for actual, expected in (
        (deep_gemm.per_token_cast_to_fp8(x, use_ue8m0), oracle.quantize(x, 1, 1e-4, use_ue8m0)),
        (deep_gemm.per_block_cast_to_fp8(x, use_ue8m0), oracle.quantize(x, 128, 1e-4, use_ue8m0)),
        (
            deep_gemm.per_channel_cast_to_fp8(x, use_ue8m0),
            flipped(oracle.quantize(x.T, 1, 1e-4, use_ue8m0)),
        ),
    ):
        for part, expected_part in zip(actual, expected, strict=True):
            assert part.is_contiguous()
            assert_same(part, expected_part)


def test_casts_in_smaller_blocks(device):
    x = torch.randn(40, 100)
    data, scales = deep_gemm.per_block_cast_to_fp8(x, False, gran_k=32)
    corner, corner_scale = oracle.quantize(x[32:, 64:96], 128)
    assert (data.shape, scales.shape) == (x.shape, (2, 4))
    assert_same(data[32:, 64:96], corner)
    assert_same(scales[1:, 2:3], corner_scale)
    _, packed = deep_gemm.per_token_cast_to_fp8(x, True, 32, use_packed_ue8m0=True)
    _, first = oracle.quantize(x[:, :32], power_of_two=True)
    assert_same(packed & 0xFF, first.view(torch.int32) >> 23)


@pytest.mark.parametrize("gran_k", [128, 32])
@pytest.mark.parametrize("kind", ["token", "block", "channel"])
def test_casts_keep_the_floor(device, kind, gran_k):
    cast = getattr(deep_gemm, f"per_{kind}_cast_to_fp8")
    data, scales = cast(torch.full((128, 128), 1e-4 / 448), use_ue8m0=False, gran_k=gran_k)
    assert_same(data, torch.ones(128, 128))
    assert_same(scales, (torch.full_like(scales, 1e-4).double() / 448).float())


@pytest.mark.parametrize("blocks", [1, 4, 5])
def test_packed_scales_are_padded_with_ones(device, blocks):
    exponents = torch.arange(3 * blocks).view(3, blocks)
    x = (448.0 * (1 << exponents)).repeat_interleave(128, 1)
    data, packed = deep_gemm.per_token_cast_to_fp8(x, True, use_packed_ue8m0=True)
    padded = torch.nn.functional.pad(exponents, (0, -blocks % 4))
    assert packed.dtype == torch.int32
    assert_same(packed.view(torch.uint8), (padded + 127).to(torch.uint8))
    assert_same(deep_gemm.unpack_ue8m0_from_int(packed), (1 << padded).float())
    assert torch.equal(deep_gemm.pack_ue8m0_to_int((1 << padded).float()), packed)
    assert_same(deep_gemm.cast_back_from_fp8(data, packed, use_packed_ue8m0=True), x)


def test_casting_back(device):
    data, scales = operand = per_row(5, 300)
    assert_same(deep_gemm.cast_back_from_fp8(data, scales), oracle.values(operand))
    narrow = deep_gemm.cast_back_from_fp8(data[:, :70], scales, gran_k=32)
    assert_same(narrow[:, 64:], data[:, 64:70].float() * scales[:, 2:])
    for wrong in (scales[:1], scales[:, :1]):
        with pytest.raises(ValueError, match=r"^cast_back_from_fp8: sf has .* need \[5, 3\]"):
            deep_gemm.cast_back_from_fp8(data, wrong)


def test_packing_refuses_what_it_would_change(device):
    for values in (torch.full((2, 4), 3.0), -torch.ones(2, 4)):
        with pytest.raises(ValueError, match=r"^pack_ue8m0_to_int: x has a value that is not"):
            deep_gemm.pack_ue8m0_to_int(values)
    with pytest.raises(ValueError, match=r"^pack_ue8m0_to_int: x is .* of shape \[2, 3\]"):
        deep_gemm.pack_ue8m0_to_int(torch.ones(2, 3))
    with pytest.raises(ValueError, match="use_ue8m0 is not; set both"):
        deep_gemm.per_token_cast_to_fp8(torch.ones(2, 3), False, use_packed_ue8m0=True)


def test_rounding_helpers(device):
    rounded = deep_gemm.ceil_to_ue8m0(torch.tensor([0, 1, 1.01, -3, torch.inf]))
    assert_same(rounded, torch.tensor([2.0**-126, 1, 2, 4, 2.0**127]))
    assert [deep_gemm.align(x, 128) for x in (0, 1, 128)] == [0, 128, 128]
    x = torch.tensor([3.0, 4.0])
    assert [float(deep_gemm.testing.calc_diff(x, y)) for y in (x, -x, 0 * x)] == [0, 2, 1]
    assert deep_gemm.testing.calc_diff(0 * x, 0 * x) == 0


def test_scale_layouts(device):
    rows, weights = per_row(2, 7, 384)[1], per_block(2, 256, 384)[1]
    transform = deep_gemm.transform_sf_into_required_layout
    result = transform(rows, 7, 384, (1, 128, 128), num_groups=2, is_sfa=True)
    assert result.stride() == (24, 1, 8)
    assert_same(result, rows)
    assert deep_gemm.get_col_major_tma_aligned_tensor(result) is result
    assert transform(rows[0], 7, 384, (1, 128)).stride() == (1, 8)
    assert transform(weights, 256, 384, (1, 128, 128), 2, is_sfa=False) is weights
    with pytest.raises(ValueError, match="blocks need"):
        transform(weights, 256, 384, (1, 128), 2)
    assert transform(rows[0], 7, 384, [1, 128], None, None, True, int32([7])).stride() == (1, 8)
    assert deep_gemm.get_tma_aligned_size(mn=7, element_size=4) == 8
    assert deep_gemm.get_tma_aligned_size(x=17, element_size=1) == 32
