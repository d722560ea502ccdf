"""The fused steps on real values. The random and the hard cases check them on exact ones."""

import pytest
import torch
from torch.nn import functional

import octile
import oracle
from octile import Gate
from support import assert_same

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def assert_is_quantized(pair, exact):
    """The scales are right, and each value is one of the two nearest that e4m3 has."""
    data, scales = oracle.quantize(exact)
    torch.testing.assert_close(pair.scales, scales, rtol=2e-5, atol=0)
    steps = (pair.data.view(torch.uint8).int() - data.view(torch.uint8).int()).abs()
    assert steps.max() <= 1
    assert steps.float().mean() < 1e-3


def assert_same_pairs(actual, expected):
    for part, expected_part in zip(actual, expected, strict=True):
        assert_same(part.cpu(), expected_part.cpu())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("k", [100, 7168, 20000])
def test_add_and_norm_are_torch_s(device, dtype, k):
    x, residual, weight = (torch.randn(*shape, k).to(dtype) for shape in ((2, 9), (2, 9), ()))
    pair, total = octile.add_rms_norm_quantize(x, residual, weight, 1e-5)
    assert_same(total, x + residual)
    assert_is_quantized(pair, functional.rms_norm(total.double(), [k], weight.double(), 1e-5))
    assert_same_pairs(octile.rms_norm_quantize(total, weight, 1e-5), pair)


@pytest.mark.parametrize("k", [100, 7168, 20000])
def test_a_norm_has_the_cpu_s_bits_in_any_batch(device, k):
    x, weight = torch.randn(40, k), torch.randn(k)
    data, scales = octile.rms_norm_quantize(x, weight)
    alone = octile.rms_norm_quantize(x[31:].cpu(), weight.cpu())
    assert_same_pairs((data[31:], scales[31:]), alone)


@pytest.mark.parametrize("replaced", [0, 1])
def test_the_sum_may_replace_either_input(device, replaced):
    inputs, weight = [torch.randn(3, 17000) for _ in range(2)], torch.randn(17000)
    expected, total = octile.add_rms_norm_quantize(*inputs, weight)
    pair = [torch.empty_like(part) for part in expected]
    octile.add_rms_norm_quantize(*inputs, weight, out=(pair, inputs[replaced]))
    assert_same_pairs([*pair, inputs[replaced]], [*expected, total])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "gate", [Gate(), Gate(1.702, 1.0, 2.0), Gate(activation="gelu_tanh"), Gate(activation="relu2")]
)
def test_the_activations(device, dtype, gate):
    x = torch.randn(33, 2 * 1100).to(dtype)
    assert_is_quantized(octile.gate_quantize(x, gate), oracle.gated(x.double(), gate))


def test_a_value_that_is_not_finite_spoils_only_its_own_row_or_block(device):
    x, weight = torch.randn(3, 512), torch.ones(512)
    x[0], x[1, 130] = 0, torch.nan
    data, scales = octile.rms_norm_quantize(x, weight)
    assert (data[0].float() == 0).all()
    assert scales.isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]
    assert octile.gate_quantize(x).scales.isnan().nonzero().tolist() == [[1, 1]]


def test_the_in_place_norm_compiles(device):
    x, residual, weight = torch.randn(4, 256), torch.randn(4, 256), torch.randn(256)
    expected, total = octile.add_rms_norm_quantize(x, residual, weight)
    pair = octile.quantize(x)

    def step(x, residual, pair):
        octile.add_rms_norm_quantize(x, residual, weight, out=(pair, residual))

    torch.compile(step, fullgraph=True, backend="aot_eager")(x, residual, pair)
    assert_same_pairs(pair, expected)
    assert_same(residual, total)


def test_a_pair_alone_is_no_output_for_the_sum(device):
    x = torch.randn(4, 256)
    with pytest.raises(TypeError, match=r"it must be \(\(data, scales\), sum\)"):
        octile.add_rms_norm_quantize(x, x, x[0], out=octile.quantize(x))


def test_bad_arguments(device):
    x, weight = torch.randn(4, 256), torch.ones(256)
    pair, wide = octile.quantize(x), torch.randn(5, 256)
    add_norm = octile.add_rms_norm_quantize
    for call, message in [
        (lambda: octile.rms_norm_quantize(x, weight.half()), "weight has dtype float16"),
        (lambda: octile.rms_norm_quantize(x, weight[:128]), r"weight has shape \[128\]"),
        (lambda: octile.rms_norm_quantize(x, weight, 0.0), "eps is 0; it must be positive"),
        (lambda: octile.rms_norm_quantize(x[None, None], weight), r"must be \[K\], \[rows, K\]"),
        (lambda: add_norm(x, x[:1], weight), r"residual has shape \[1, 256\]"),
        (lambda: add_norm(x, wide[:4], weight, out=(pair, wide[1:])), "sum overlaps residual"),
        (lambda: octile.gate_quantize(x[:, :255]), "even number of columns"),
        (lambda: octile.gate_quantize(x, Gate(activation="tanh")), "activation is 'tanh'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
