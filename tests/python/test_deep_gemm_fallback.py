"""What Octile cannot serve goes to a real DeepGEMM. test_install.py covers how that is imported."""

import types

import pytest
import torch

from deep_gemm_support import contiguous, dense, flat, masked, over_k, over_k_by_ends
from octile.compat import deep_gemm
from octile.compat.deep_gemm import _fallback
from oracle import product
from support import assert_same
from test_torch_ops import OpCalls

pytestmark = pytest.mark.usefixtures("fresh_deep_gemm")


@pytest.fixture
def real(fresh_deep_gemm, monkeypatch):
    """An empty stand-in for a real DeepGEMM. `loads` counts how often it was imported."""
    module = types.ModuleType("deep_gemm")
    module.loads = 0

    def import_package(may_be_vllms):
        module.loads += 1
        return module

    monkeypatch.setattr(_fallback, "import_package", import_package)
    return module


def with_b(arguments, dtype=None, scales_dtype=None):
    a, (data, scales), *rest = arguments
    return a, (data.view(dtype or data.dtype), scales.view(scales_dtype or scales.dtype)), *rest


def einsum(expr="bhr,hdr->bhd"):
    a, b, d, _ = masked(3)
    return expr, a, b, d


def with_lengths(a, b, d, lengths):
    return a, b, d, lengths.tolist(), lengths


def with_alignment(alignment, arguments):
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    return arguments


MASKED, OVER_K = "m_grouped_fp8_gemm_nt_masked", "k_grouped_fp8_gemm_nt_contiguous"
ROUNDING = types.SimpleNamespace(_kind=4)
# For each case: the call, its positional and keyword arguments, and the cause that errors give.
UNSERVED = {
    "recipe": ("fp8_gemm_nt", lambda: dense(7), {"recipe": (1, 32, 32)}, "recipe is "),
    "recipe_b": ("fp8_gemm_nt", lambda: dense(7), {"recipe_b": [1, 32]}, "recipe_b is "),
    "FP4": ("fp8_fp4_gemm_nt", lambda: with_b(dense(7), torch.int8), {}, "b has .* FP4"),
    "FP4 and c": (
        "fp8_fp4_gemm_nt",
        lambda: (*with_b(dense(7), torch.uint8), torch.ones(7, 40)),
        {},
        "b has .* FP4",
    ),
    "FP4 experts": (
        "m_grouped_fp8_fp4_gemm_nt_contiguous",
        lambda: with_b(contiguous(7), torch.float4_e2m1fn_x2),
        {},
        "b has .* FP4",
    ),
    "packed scales": (
        "fp8_gemm_nt",
        lambda: with_b(dense(7), scales_dtype=torch.int32),
        {},
        "b's scales are packed",
    ),
    "overlap": (
        MASKED,
        lambda: (*masked(7), 7),
        {"enable_overlap": True, "signal": None},
        "got the unknown argument enable_overlap and signal",
    ),
    "more arguments": (MASKED, lambda: (*masked(7), 7, *[None] * 7), {}, "got 12 positional"),
    "epilogue": ("fp8_gemm_nt", lambda: dense(7), {"epilogue": ROUNDING}, "epilogue is a "),
    "expression": ("fp8_einsum", lambda: einsum("bhr,hdr->hbd"), {}, "expr is "),
    "quantized output": (
        "fp8_einsum",
        lambda: (*einsum()[:3], (torch.zeros(3, 3, 40), torch.zeros(3, 1))),
        {},
        "d is a pair",
    ),
    "recipe over K": (
        OVER_K,
        lambda: with_lengths(*over_k(7, flat, [128])),
        {"recipe": (1, 1, 32)},
        "recipe is ",
    ),
    "padded scales": (
        OVER_K,
        lambda: with_alignment(256, with_lengths(*over_k(7, flat, [128]))),
        {"use_padded_sf_layout": True},
        "use_padded_sf_layout is set and the alignment is 256",
    ),
    "ends over K": (
        "k_grouped_fp8_gemm_tn_contiguous",
        lambda: with_alignment(32, with_lengths(*over_k_by_ends(7))),
        {"use_psum_layout": True},
        "use_psum_layout is set and the alignment is 32",
    ),
    "scale layout": (
        "transform_sf_into_required_layout",
        lambda: (torch.ones(7, 8), 7, 256, (1, 32)),
        {},
        "recipe is ",
    ),
    "cast": ("per_token_cast_to_fp8", lambda: (torch.ones(7, 256), False, 256), {}, "gran_k is "),
}


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("case", UNSERVED)
def test_the_real_one_gets_the_call_as_it_was_made(device, real, case, is_watched):
    name, make_arguments, keywords, _ = UNSERVED[case]
    setattr(real, name, lambda *args, **kwargs: (args, kwargs))
    arguments = make_arguments()
    for _ in range(2):  # the second call does not try Octile first
        with OpCalls() if is_watched else torch.enable_grad():
            args, kwargs = getattr(deep_gemm, name)(*arguments, **keywords)
        assert [id(each) for each in args] == [id(each) for each in arguments]
        assert kwargs == keywords
    assert not any(each._version for each in arguments if isinstance(each, torch.Tensor))


@pytest.mark.parametrize("case", UNSERVED)
def test_without_a_real_one_the_error_gives_the_cause(device, case):
    name, make_arguments, keywords, cause = UNSERVED[case]
    message = f"^{name}: {cause}.*Octile cannot serve that, and no real DeepGEMM is installed"
    with pytest.raises(TypeError if cause.startswith("got") else ValueError, match=message):
        getattr(deep_gemm, name)(*make_arguments(), **keywords)


@pytest.mark.parametrize("case", ["recipe", "FP4", "packed scales", "overlap", "epilogue"])
def test_a_handed_over_call_compiles_whole(device, real, case):
    def fill(a, b, d, *args, **kwargs):
        d.fill_(5)

    name, make_arguments, keywords, _ = UNSERVED[case]
    setattr(real, name, fill)
    arguments = make_arguments()
    compiled = torch.compile(getattr(deep_gemm, name), fullgraph=True, backend="aot_eager")
    compiled(*arguments, **keywords)
    assert (arguments[2] == 5).all()


def test_another_spelling_will_do(device, real):
    real.fp8_m_grouped_gemm_nt_masked = lambda *args, **kwargs: "real"
    assert deep_gemm.m_grouped_fp8_gemm_nt_masked(*masked(7), 7, enable_overlap=True) == "real"
    with pytest.raises(ValueError, match="the installed DeepGEMM lacks it too"):
        deep_gemm.fp8_gemm_nt(*dense(7), recipe=(1, 32, 32))


def test_other_calls_and_mistakes_stay_with_octile(device, real):
    real.fp8_gemm_nt = lambda *args, **kwargs: "real"
    a, b, d = dense(7)
    deep_gemm.set_num_sms(8)
    deep_gemm.fp8_gemm_nt(a, b, d)
    with pytest.raises(ValueError, match="a's scales"):
        deep_gemm.fp8_gemm_nt((a[0], a[1][:1]), b, d)
    assert real.loads == 0
    assert deep_gemm.fp8_gemm_nt(*with_b((a, b, d), torch.int8)) == "real"
    deep_gemm.fp8_gemm_nt(a, b, d, d)
    assert_same(d, 2 * product(a, b))


@pytest.mark.parametrize("when", ["before it loads", "later", "in a graph"])
@pytest.mark.parametrize(
    ("setter", "value"),
    [
        ("set_num_sms", 112),
        ("set_pdl", False),
        ("use_deterministic_algorithms", True),
        ("set_mk_alignment_for_contiguous_layout", 64),
        ("set_compile_mode", 1),
        ("set_tc_util", 50),
        ("set_ignore_compile_dims", True),
        ("set_block_size_multiple_of", (16, 32)),
    ],
)
def test_settings_are_passed_on(real, setter, value, when):
    def set_it(x):
        getattr(deep_gemm, setter)(value)
        return x + 1

    seen = []
    setattr(real, setter, seen.append)
    if when != "before it loads":
        _fallback.real_module()
    if when == "in a graph":
        set_it = torch.compile(set_it, fullgraph=True, backend="aot_eager")
    set_it(torch.ones(1))
    _fallback.real_module()
    assert [(each, type(each)) for each in seen] == [(value, type(value))]


def test_pdl_reads_as_the_real_ones_until_it_is_set(real):
    real.get_pdl = lambda: False
    assert not deep_gemm.get_pdl()
    deep_gemm.set_pdl(True)
    assert deep_gemm.get_pdl()
