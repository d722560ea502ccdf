"""The DeepGEMM layer's products, helpers and settings."""

import dataclasses

import pytest
import torch

import oracle
from octile._runtime import planner
from octile.compat import deep_gemm
from octile.compat.deep_gemm._settings import settings
from oracle import grouped_product, product
from support import Guarded, assert_same, int32, integers, per_block, per_row


@pytest.fixture(autouse=True)
def _restore_settings():
    before = dataclasses.asdict(settings)
    yield
    for name, value in before.items():
        setattr(settings, name, value)


def flipped(operand):
    return tuple(part.mT.contiguous() for part in operand)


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


def contiguous_case(alignment):
    """Groups of 5, 0 and 70 rows, and then 9 rows past the last group's padding."""
    ids = [0] * 5 + [-1] * (-5 % alignment) + [2] * 70
    ends = int32([5, 5 + -5 % alignment, len(ids)])
    ids = int32(ids + [-1] * (-len(ids) % alignment + 9))
    a, b = per_row(len(ids), 256), per_block(3, 40, 256)
    return a, b, ids, ends, grouped_product(a, b, ids)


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


def k_groups(ks):
    a, b = [per_row(24, k) for k in ks], [per_row(40, k) for k in ks]
    return a, b, torch.stack([product(*pair) for pair in zip(a, b, strict=True)])


def flat(groups):
    data = torch.cat([data.float().flatten() for data, _ in groups]).to(oracle.E4M3)
    return data, torch.cat([scales for _, scales in groups], 1)


def stacked(groups, alignment=1):
    pad = torch.nn.functional.pad
    data = [pad(data.float(), (0, -data.shape[1] % alignment)) for data, _ in groups]
    return flipped((torch.cat(data, 1).to(oracle.E4M3), flat(groups)[1]))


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
    lhs, rhs = ((data, scales.T.contiguous()) for data, scales in (flat(a), flat(b)))
    out = torch.ones(expected.shape)
    deep_gemm.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(lhs, rhs, out, batch_sizes=ks)
    assert_same(out, expected + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": (1, 1, 128)}, r"b's scales has shape \[2, 2\].*1x128 blocks need \[256, 2\]"),
        ({"recipe_a": (128, 128)}, r"a's scales has shape \[6, 2\].*need \[1, 2\]"),
        ({"recipe": (1, 128, 32)}, "the recipe gives a a scale for each 1x32 block"),
        ({"recipe_b": (200, 128)}, "the recipe gives b a scale for each 200x128 block"),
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
    with pytest.raises(TypeError, match="pass either grouped_layout or"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d)
    with pytest.raises(ValueError, match=r"a has 256 elements but ks_cpu is \[256\]"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, d[None], [256], int32([256]))


def test_a_row_keeps_its_bits_whatever_the_batch(device):
    x = deep_gemm.per_token_cast_to_fp8(torch.randn(300, 4096), False)
    w = deep_gemm.per_block_cast_to_fp8(torch.randn(128, 4096), False)

    def first_row(m):
        d = torch.empty(m, 128)
        deep_gemm.fp8_gemm_nt((x[0][:m], x[1][:m]), w, d)
        assert planner.last_plan().k_splits == 1
        return d[0]

    for m in (31, 33, 300):
        assert_same(first_row(m), first_row(1))


def test_num_sms_limits_the_launch(device):
    a, b, d = per_row(512, 128), per_block(1024, 128), torch.empty(512, 1024)
    everything = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(3)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert deep_gemm.get_num_sms() == 3
    assert planner.last_plan().clusters <= 6  # Small tiles run two to an SM.
    deep_gemm.set_num_sms(0)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert planner.last_plan().clusters > 6
    assert deep_gemm.get_num_sms() == everything


def test_compile_mode_writes_nothing(device):
    a, b, d = per_row(2, 128), per_block(8, 128), torch.full((2, 8), torch.nan)
    before = deep_gemm.get_compile_mode()
    deep_gemm.set_compile_mode(1)
    deep_gemm.fp8_gemm_nt(a, b, d, torch.ones(2, 8))
    assert d.isnan().all()
    deep_gemm.set_compile_mode(before)
    deep_gemm.fp8_gemm_nt(a, b, d)
    assert_same(d, product(a, b))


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
