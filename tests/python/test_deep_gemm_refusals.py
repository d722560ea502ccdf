"""The DeepGEMM layer refuses wrong arguments, names them, and writes nothing."""

import pytest
import torch

from deep_gemm_support import PRODUCTS
from octile.compat import deep_gemm
from oracle import product
from support import assert_same, int32, per_block, per_row

pytestmark = pytest.mark.usefixtures("fresh_deep_gemm")

SPOILERS = {
    "one row": lambda data, scales: (data, scales[..., :1, :]),
    "one column": lambda data, scales: (data, scales[..., :1]),
    "one matrix": lambda data, scales: (data, scales[:1]),
    "an axis less": lambda data, scales: (data, scales[0]),
    "a scalar": lambda data, scales: (data, scales.flatten()[0]),
    "None": lambda data, scales: (data, None),
    "bare data": lambda data, scales: data,
}


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("case", PRODUCTS)
def test_scales_are_never_broadcast(device, case, position):
    function, make_arguments = PRODUCTS[case]
    for name, spoil in SPOILERS.items():
        arguments = list(make_arguments(100))
        data, scales = arguments[position]
        arguments[position] = spoiled = spoil(data, scales)
        has_scales = name not in ("None", "bare data")
        if has_scales and spoiled[1].shape == scales.shape:  # one block has one row of scales
            continue
        with pytest.raises(ValueError if has_scales else TypeError, match="scales"):
            function(*arguments)
        assert not arguments[2].any(), name


def test_one_row_of_scales_for_a_needs_a_recipe(device):
    a, b, d = per_block(100, 256), per_block(100, 256), torch.empty(100, 100)
    with pytest.raises(ValueError, match=r"need \[100, 2\]; if its blocks are 128x128, say so"):
        deep_gemm.fp8_gemm_nt(a, b, d)
    deep_gemm.fp8_gemm_nt(a, b, d, recipe=(128, 128, 128))
    assert_same(d, product(a, b))


def test_a_compiled_call_refuses_scales_too(device):
    (data, scales), b, d = per_row(100, 256), per_block(8, 256), torch.zeros(100, 8)
    compiled = torch.compile(deep_gemm.fp8_gemm_nt, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"a's scales has shape \[100, 1\]"):
        compiled((data, scales[:, :1]), b, d, torch.ones(100, 8))
    assert not d.any()


def test_a_refused_call_does_not_copy_c(device):
    a, (b, b_scales) = per_row(5, 256), per_row(8, 256)
    c, d = torch.ones(1, 5, 8), torch.zeros(1, 5, 8)
    not_fp8 = b.float()
    with pytest.raises(ValueError, match="float32"):
        deep_gemm.fp8_gemm_nt(a, (not_fp8, b_scales), d[0], c[0])
    with pytest.raises(ValueError, match="float32"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(
            a, (not_fp8, b_scales), d, [256], int32([256]), c
        )
    assert not d.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": (1, 1, 128)}, r"b's scales has shape \[2, 2\].*1x128 blocks need \[256, 2\]"),
        ({"recipe_a": (128, 128)}, r"a's scales has shape \[6, 2\].*need \[1, 2\]"),
        ({"recipe": (1, 128, 32)}, r"recipe is \(1, 128, 32\), whose blocks are not 1x128"),
        ({"recipe_b": (200, 128)}, r"recipe_b is \(200, 128\), whose blocks are not 1x128"),
        ({"recipe": (1, 128)}, r"recipe is \(1, 128\)"),
        ({"recipe": (1, 128, 128), "recipe_a": (1, 128)}, "got recipe as well as"),
    ],
)
def test_a_recipe_that_contradicts_the_scales(device, arguments, message):
    a, b, d = per_row(6, 256), per_block(256, 256), torch.full((6, 256), torch.nan)
    with pytest.raises(ValueError, match=f"^fp8_gemm_nt: {message}"):
        deep_gemm.fp8_gemm_nt(a, b, d, torch.zeros_like(d), **arguments)
    experts = tuple(part[None] for part in b)
    with pytest.raises(ValueError, match="recipe"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, experts, d, int32([0] * 6), **arguments)
    with pytest.raises(ValueError, match="recipe"):
        deep_gemm.m_grouped_fp8_gemm_nt_masked(
            tuple(part[None] for part in a), experts, d[None], int32([6]), 6, **arguments
        )
    assert d.isnan().all()


def test_other_errors_name_the_call(device):
    a, b, d = per_row(2, 128), per_block(8, 128), torch.empty(2, 8)
    with pytest.raises(ValueError, match=r"^fp8_gemm_nt: .*b has K = 256"):
        deep_gemm.fp8_gemm_nt(a, per_block(8, 256), d)
    with pytest.raises(ValueError, match=r"^fp8_gemm_nt: c has shape \[8\]"):
        deep_gemm.fp8_gemm_nt(a, b, d, torch.ones(8))
    with pytest.raises(ValueError, match=r"^fp8_einsum: expr is 'mk,nk->mn'"):
        deep_gemm.fp8_einsum("mk,nk->mn", a, b, d)
    with pytest.raises(
        TypeError, match=r"^m_grouped_fp8_gemm_nt_contiguous: grouped_layout is None"
    ):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d)
    with pytest.raises(ValueError, match=r"a has 256 elements .* 2 rows and ks_cpu adds up to 256"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d[None], [256], int32([256]))
    with pytest.raises(ValueError, match="ks_cpu has 0 items but d has 1 groups"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, a, torch.empty(1, 2, 2), None, int32([128]))
    with pytest.raises(ValueError, match=r"^fp8_gemm_nt: got alpha = 2 as well as an epilogue"):
        deep_gemm.fp8_gemm_nt(a, b, d, alpha=2, epilogue=deep_gemm.epilogue.Identity())
