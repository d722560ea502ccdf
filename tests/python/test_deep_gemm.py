"""The DeepGEMM layer's products."""

import inspect
import types

import pytest
import torch

import oracle
from deep_gemm_support import (
    contiguous_case,
    flat,
    flat_with_scales_by_block,
    flipped,
    k_groups,
    stacked,
)
from octile.compat import deep_gemm
from oracle import product
from support import Guarded, assert_same, int32, integers, per_block, per_row

pytestmark = pytest.mark.usefixtures("fresh_deep_gemm")

RECIPES = "recipe recipe_a recipe_b compiled_dims disable_ue8m0_cast"
CONTIGUOUS = f"a b d grouped_layout {RECIPES} use_psum_layout ensure_zero_padding"
OVER_K = "a b d ks_cpu grouped_layout c recipe compiled_dims use_psum_layout use_padded_sf_layout"
# As in sgl-deep-gemm 0.2.5 and vLLM 0.36, taken together.
ARGUMENTS = {
    "fp8_gemm_nt": f"a b d c {RECIPES} alpha epilogue",
    "fp8_fp4_gemm_tn": f"a b d c {RECIPES} alpha epilogue",
    "fp8_einsum": "expr a b d c recipe epilogue use_128x4_sfd_layout",
    "m_grouped_fp8_gemm_nt_contiguous": f"{CONTIGUOUS} expected_m_for_psum_layout epilogue",
    "m_grouped_fp8_gemm_nn_contiguous": f"{CONTIGUOUS} epilogue",
    "m_grouped_fp8_gemm_nt_masked": f"a b d masked_m expected_m {RECIPES} epilogue",
    "k_grouped_fp8_gemm_nt_contiguous": f"{OVER_K} epilogue",
    "k_grouped_fp8_gemm_tn_contiguous": f"{OVER_K} epilogue",
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_come_in_deep_gemms_order(name):
    parameters = inspect.signature(getattr(deep_gemm, name)).parameters.values()
    positional = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    assert positional == ARGUMENTS[name].split()


@pytest.mark.parametrize("spelling", ["fp8", "fp8_fp4"])
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_dense_layouts(device, spelling, layout):
    a, b, output = per_row(7, 300), per_block(130, 300), Guarded(7, 130)
    getattr(deep_gemm, f"{spelling}_gemm_{layout}")(
        a=flipped(a) if layout[0] == "t" else a,
        b=flipped(b) if layout[1] == "n" else b,
        d=output.out,
        recipe_a=(1, 128),
        recipe_b=(128, 128),
        compiled_dims="mnk",
        disable_ue8m0_cast=True,
    )
    output.check(product(a, b))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("c_is", ["d", "a view of d", "apart"])
def test_c_is_added(device, dtype, c_is):
    a, b, old = per_row(9, 256), per_row(40, 256), integers(9, 40, dtype=dtype)
    d = torch.full_like(old, torch.nan) if c_is == "apart" else old.clone()
    c = {"d": d, "a view of d": d[:], "apart": old}[c_is]
    expected = product(a, b) + old
    deep_gemm.fp8_gemm_nt(a, b, d, c=c, recipe=(1, 1, 128))
    assert_same(d, expected)


def test_skip_head_mid(device):
    a, b, output = per_row(5, 128), per_block(48, 128), Guarded(5, 2 * 32)
    deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, output.out, (16, 8, 8))
    left, right = product(a, b).view(5, 2, 24).split([16, 8], -1)
    output.check(torch.cat([left, torch.full((5, 2, 8), torch.nan), right], -1).flatten(1))


@pytest.mark.parametrize(
    ("expr", "a_axes", "b_axes", "d_axes"),
    [
        ("bhr,hdr->bhd", (1, 0, 2), (0, 1, 2), (1, 0, 2)),
        ("bhd,hdr->bhr", (1, 0, 2), (0, 2, 1), (1, 0, 2)),
        ("bhd,bhr->hdr", (2, 0, 1), (2, 0, 1), (0, 1, 2)),
    ],
)
def test_einsum(device, expr, a_axes, b_axes, d_axes):
    a, b = per_row(3, 5, 256), per_block(3, 130, 256)
    c = integers(3, 5, 130, dtype=torch.float32).permute(d_axes).contiguous()
    d = torch.empty_like(c)
    left = tuple(part.permute(a_axes).contiguous() for part in a)
    right = tuple(part.permute(b_axes).contiguous() for part in b)
    deep_gemm.fp8_einsum(expr, left, right, d, c)
    values = oracle.values(a).permute(a_axes), oracle.values(b).permute(b_axes)
    assert_same(d, torch.einsum(expr, *values) + c)


@pytest.mark.parametrize("alignment", [128, 32])
@pytest.mark.parametrize("psum", [False, True])
@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_contiguous(device, alignment, psum, zero, layout):
    a, b, ids, ends, expected = contiguous_case(alignment)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    output = Guarded(len(ids), 40)
    run = getattr(deep_gemm, f"m_grouped_fp8_gemm_{layout}_contiguous")
    experts = b if layout == "nt" else flipped(b)
    routing = ends if psum else ids
    run(a, experts, output.out, routing, use_psum_layout=psum, ensure_zero_padding=zero)
    if zero or not psum:
        expected[:-9].nan_to_num_(0)
    output.check(expected)


def test_earlier_names_of_dense_and_contiguous(device):
    a, b, ids, _, expected = contiguous_case(128)
    expected[:-9].nan_to_num_(0)
    first, second, dense = (Guarded(len(ids), 40) for _ in range(3))
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, first.out, m_indices=ids)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(lhs=a, rhs=b, out=second.out, m_indices=ids)
    deep_gemm.gemm_fp8_fp8_bf16_nt(lhs=a, rhs=(b[0][0], b[1][0]), out=dense.out)
    first.check(expected)
    second.check(expected)
    dense.check(product(a, b)[0])


@pytest.mark.parametrize("expected_m", [0, 512])
@pytest.mark.parametrize(
    "name",
    [
        "m_grouped_fp8_gemm_nt_masked",
        "fp8_m_grouped_gemm_nt_masked",
        "m_grouped_fp8_fp4_gemm_nt_masked",
        "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    ],
)
def test_masked(device, name, expected_m):
    a, b, output = per_row(3, 65, 256), per_block(3, 40, 256), Guarded(3, 65, 40)
    counts = int32([65, 0, 2])
    getattr(deep_gemm, name)(a, b, output.out, masked_m=counts, expected_m=expected_m)
    unused = torch.arange(65) >= counts[:, None]
    output.check(product(a, b).masked_fill(unused[..., None], torch.nan))


@pytest.mark.parametrize("ks", [[256, 0, 128], [100, 0, 129, 16]])
@pytest.mark.parametrize("with_c", [False, True])
@pytest.mark.parametrize(("layout", "arrange"), [("nt", flat), ("tn", stacked)])
def test_k_grouped(device, ks, with_c, layout, arrange):
    a, b, expected = k_groups(ks)
    output = Guarded(*expected.shape, dtype=torch.float32)
    run = getattr(deep_gemm, f"k_grouped_fp8_gemm_{layout}_contiguous")
    if with_c:
        c = integers(*expected.shape, dtype=torch.float32)
        run(arrange(a), arrange(b), output.out, ks, int32(ks), c)
        expected += c
    else:
        run(arrange(a), arrange(b), output.out, ks=ks, ks_tensor=int32(ks))
    output.check(expected)


def test_k_grouped_by_ends(device):
    a, b, expected = k_groups([100, 0, 129])
    d, ends = torch.empty(expected.shape), int32([100, 128, 257])
    deep_gemm.k_grouped_fp8_gemm_tn_contiguous(
        stacked(a, 128), stacked(b, 128), d, None, ends, use_psum_layout=True
    )
    assert_same(d, expected)


@pytest.mark.parametrize(("m", "k"), [(5, 300), (3, 300), (5, 0)])
def test_earlier_wgrad(device, m, k):
    a, b, out = per_row(m, k), per_row(9, k), torch.ones(m, 9)
    deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt((a[0], a[1].T.contiguous()), b, out)
    assert_same(out, product(a, b) + 1)


def test_earlier_k_grouped_wgrad(device):
    ks = [100, 0, 256]
    a, b, expected = k_groups(ks)
    lhs, rhs = flat_with_scales_by_block(a), flat_with_scales_by_block(b)
    out = torch.ones(expected.shape)
    deep_gemm.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(lhs, rhs, out, batch_sizes=ks)
    assert_same(out, expected + 1)


@pytest.mark.parametrize("alpha", [None, 0.0, -0.5, 2])
@pytest.mark.parametrize("in_place", [False, True])
def test_alpha_multiplies_the_product_but_not_c(device, alpha, in_place):
    a, b, c = per_row(9, 256), per_block(40, 256), integers(9, 40, dtype=torch.float32)
    expected = (1 if alpha is None else alpha) * product(a, b) + c
    d = c if in_place else torch.empty_like(c)
    deep_gemm.fp8_gemm_nt(a, b, d, c, alpha=alpha, epilogue=None)
    assert_same(d, expected)


@pytest.mark.parametrize(
    ("make_epilogue", "factor"),
    [
        pytest.param(lambda: None, 1, id="None"),
        pytest.param(lambda: deep_gemm.epilogue.Identity(), 1, id="Identity"),
        pytest.param(lambda: deep_gemm.epilogue.Alpha(0.5), 0.5, id="Alpha"),
        pytest.param(lambda: types.SimpleNamespace(_kind=2, alpha=4.0), 4, id="SGLang's"),
        pytest.param(lambda: types.SimpleNamespace(kind=1, alpha=None), 1, id="vLLM's"),
    ],
)
def test_epilogues(device, make_epilogue, factor):
    a, b = per_row(1, 5, 128), per_row(1, 8, 128)
    a_matrix, b_matrix = ((data[0], scales[0]) for data, scales in (a, b))
    a_by_head = tuple(part.transpose(0, 1) for part in a)
    ids, over_k = int32([0] * 5), ([128], int32([128]), None, (1, 1, 128), "mn", False)
    epilogue, d = make_epilogue(), torch.empty(1, 5, 8)
    for name, *arguments in (
        ("fp8_gemm_nt", a_matrix, b_matrix, d[0]),
        ("fp8_einsum", "bhr,hdr->bhd", a_by_head, b, d.transpose(0, 1), None, (1, 1, 128)),
        ("m_grouped_fp8_gemm_nt_contiguous", a_matrix, b, d[0], ids),
        ("m_grouped_fp8_gemm_nn_contiguous", a_matrix, flipped(b), d[0], ids),
        ("m_grouped_fp8_gemm_nt_masked", a, b, d, int32([5]), 5),
        ("k_grouped_fp8_gemm_nt_contiguous", a_matrix, b_matrix, d, *over_k),
    ):
        d.fill_(torch.nan)
        getattr(deep_gemm, name)(*arguments, epilogue=epilogue)
        assert_same(d, factor * product(a, b), name)
    # vLLM's copy has no use_padded_sf_layout, so its epilogue comes one place sooner.
    d.fill_(torch.nan)
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a_matrix, b_matrix, d, *over_k, epilogue)
    assert_same(d, factor * product(a, b))


@pytest.mark.parametrize("alignment", [128, 32])
@pytest.mark.parametrize(("layout", "arrange"), [("nt", flat), ("tn", stacked)])
def test_padded_scales_over_k(device, alignment, layout, arrange):
    ks = [160, 0, 128]
    a, b, expected = k_groups(ks)
    d = torch.empty(expected.shape)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    run = getattr(deep_gemm, f"k_grouped_fp8_gemm_{layout}_contiguous")
    run(arrange(a), arrange(b), d, ks=ks, grouped_layout=int32(ks), use_padded_sf_layout=True)
    assert_same(d, expected)
