import pytest
import torch

from octile.compat.flag_gems import fp8_matmul
from oracle import product
from support import assert_same, per_block, per_row

E8M0 = torch.float8_e8m0fnu


@pytest.mark.parametrize("shape", [(5, 256), (2, 3, 100), (136,), (0, 128)])
def test_any_shape(device, shape):
    a, b = per_row(*shape), per_block(130, shape[-1])
    result = fp8_matmul(a=a[0], a_s=a[1], b=b[0], b_s=b[1])
    assert result.dtype == torch.bfloat16
    assert_same(result, product(a, b))


def test_scales_with_flattened_rows(device):
    a, b = per_row(2, 3, 256), per_block(130, 256)
    assert_same(fp8_matmul(a[0], a[1].reshape(6, 2), *b), product(a, b))


@pytest.mark.parametrize("stored_as", [E8M0, torch.uint8])
def test_e8m0_scales(device, stored_as):
    a, b = per_row(5, 256), per_block(130, 256)
    a_s, b_s = (scales.to(E8M0).view(stored_as) for scales in (a[1], b[1]))
    assert_same(fp8_matmul(a[0], a_s, b[0], b_s, scale_dtype=E8M0), product(a, b))


def test_other_scale_types_are_refused():
    with pytest.raises(ValueError, match=r"scale_dtype is torch\.int32"):
        fp8_matmul(*per_row(5, 256), *per_block(130, 256), scale_dtype=torch.int32)
