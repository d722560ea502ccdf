"""NumPy and CuPy arrays, which take the same path on the CPU and on the GPU."""

import subprocess
import sys

import numpy
import pytest
import torch

import octile
import oracle
from oracle import E4M3, grouped_product, product
from support import assert_same, int32, integers, per_block, per_row


@pytest.fixture
def xp(device):
    return numpy if device == "cpu" else pytest.importorskip("cupy")


@pytest.fixture
def array(xp):
    """Copies a tensor, or an operand's two, to the array library. e4m3 becomes uint8."""

    def convert(value):
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        return xp.asarray((value.view(torch.uint8) if value.dtype == E4M3 else value).cpu().numpy())

    return convert


@pytest.fixture
def tensor(xp, device):
    def convert(value):
        assert type(value) is xp.ndarray
        result = torch.from_numpy(value if xp is numpy else value.get()).to(device)
        return result.view(E4M3) if result.dtype == torch.uint8 else result

    return convert


@pytest.mark.parametrize("k", [256, 100])
@pytest.mark.parametrize("out_dtype", [None, "float16", "uint8"])
def test_gemm(array, tensor, k, out_dtype):
    a, b, bias = per_row(7, k), per_block(130, k), integers(130, dtype=torch.float32)
    left = array(a)
    result = octile.gemm(left, array(b), array(bias), out_dtype=out_dtype)
    assert (result.dtype, left[0].dtype) == (out_dtype or "float32", "uint8")
    assert_same(tensor(result), product(a, b) + bias)


def test_views_are_read_and_written_in_place(xp, array, tensor):
    a, b = per_row(7, 256), per_block(40, 256)
    wide = xp.ones((7, 64), "float32")
    data, scales = array(a)
    octile.gemm((xp.asfortranarray(data), scales), array(b), out=wide[:, 8:48], accumulate=True)
    assert_same(tensor(wide), torch.nn.functional.pad(product(a, b), (8, 16)) + 1)


def test_groups_and_lists(array, tensor):
    a, b, ids = per_row(9, 256), per_block(2, 40, 256), int32([0] * 4 + [1] * 5)
    result = octile.grouped_gemm(array(a), array(b), indices=array(ids), check_routing=True)
    assert_same(tensor(result), grouped_product(a, b, ids))
    with pytest.raises(ValueError, match="indices"):
        octile.grouped_gemm(array(a), array(b), indices=array(ids + 5), check_routing=True)
    other = per_row(5, 256)
    gradient = octile.grouped_wgrad(array(a), array(other), offsets=array(int32([0, 256])))
    assert_same(tensor(gradient)[1], product(a, other))
    results = octile.gemm_list([array(a), array(other)], [array(other), array(a)])
    assert_same(tensor(results[0]), product(a, other))
    assert_same(tensor(results[1]), product(other, a))


def test_quantizers(array, tensor):
    x = torch.randn(130, 300).half()
    direct, transposed = octile.quantize_with_transpose(array(x))
    for actual, expected in (
        (octile.quantize(array(x), (128, 128)), oracle.quantize(x, 128)),
        (direct, oracle.quantize(x)),
        (transposed, oracle.quantize(x.T)),
    ):
        assert_same(tensor(actual.data), expected[0])
        assert_same(tensor(actual.scales), expected[1])
        assert_same(tensor(octile.dequantize(actual)), oracle.values(expected))


def test_moe(array, tensor):
    x, ids, mix = torch.randn(9, 256).half(), torch.randint(-1, 4, (9, 3)), torch.rand(9, 3)
    arguments = x / 64, per_block(4, 384, 256), per_block(4, 256, 192), ids, mix
    expected = octile.moe(*arguments, out_dtype=torch.float32)
    x, w_gate_up, w_down, ids, mix = array(arguments)
    assert_same(tensor(octile.moe(x, w_gate_up, w_down, ids, mix, out_dtype="float32")), expected)
    assert_same(tensor(octile.moe(octile.quantize(x), w_gate_up, w_down, ids, mix)), expected)

    tokens, offsets, rows = octile.moe_route(x, ids, 4)
    activations = octile.grouped_gemm(
        tokens, w_gate_up, offsets=offsets, gate=octile.Gate(), out_dtype=octile.Quantized
    )
    y = octile.grouped_gemm(activations, w_down, offsets=offsets)
    assert_same(tensor(octile.moe_combine(y, rows, mix)), expected)


def test_moe_without_torch(xp):
    """Against FP64 in NumPy, so the error is that of rounding three times to e4m3."""
    script = f"""
import sys
sys.modules["torch"] = None
import numpy, {xp.__name__} as xp, octile
random = numpy.random.default_rng(0)
x = random.standard_normal((9, 256), "float32")
gate_up = random.standard_normal((4, 384, 256), "float32") / 16
down = random.standard_normal((4, 256, 192), "float32") / 16
ids, mix = random.integers(-1, 4, (9, 3)), random.random((9, 3), "float32")

expected = numpy.zeros(x.shape)
for token, slot in numpy.argwhere(ids >= 0):
    g, u = numpy.split(gate_up[ids[token, slot]] @ x[token].astype("float64"), 2)
    expected[token] += mix[token, slot] * (down[ids[token, slot]] @ (g / (1 + numpy.exp(-g)) * u))

weights = [octile.quantize(xp.asarray(w), (128, 128)) for w in (gate_up, down)]
actual = octile.moe(xp.asarray(x), *weights, xp.asarray(ids), xp.asarray(mix))
assert type(actual) is xp.ndarray and actual.dtype == "float32"
error = numpy.array(actual.tolist()) - expected
assert numpy.linalg.norm(error) < 0.09 * numpy.linalg.norm(expected)
"""
    subprocess.run([sys.executable, "-B", "-c", script], check=True, timeout=120)


def test_cupy_s_current_stream_is_used(gpu):
    """Work on any other stream would not be captured, so the replay would not redo it."""
    cupy = pytest.importorskip("cupy")
    one = cupy.full((4, 128), 0x38, "uint8")
    out = octile.gemm(one, one)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        octile.gemm(one, one, out=out, accumulate=True)
        graph = stream.end_capture()
        graph.launch(stream)
        graph.launch(stream)
        stream.synchronize()
    assert (out.get() == 3 * 128).all()


def test_without_torch(xp):
    script = f"""
import sys
sys.modules["torch"] = None
import {xp.__name__} as xp, octile
x = octile.quantize(xp.full((3, 200), 448, "float32"))
assert (octile.gemm(x, x) == 200 * 448**2).all()
"""
    subprocess.run([sys.executable, "-B", "-c", script], check=True, timeout=120)


def test_types_from_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    data = numpy.full((2, 128), 3, ml_dtypes.float8_e4m3fn)
    scales = numpy.full((2, 1), 0.5, ml_dtypes.float8_e8m0fnu)
    result = octile.gemm((data, scales), data, out_dtype=ml_dtypes.bfloat16)
    assert result.dtype == ml_dtypes.bfloat16
    assert (result == 576).all()


def test_read_only_arrays_are_read_but_not_written():
    x = numpy.full((3, 200), 448, "float32")
    data, scales = octile.quantize(x)
    for array in (x, data, scales):
        array.flags.writeable = False
    assert (octile.quantize(x).data == data).all()
    assert (octile.gemm_list([(data, scales)], [(data, scales)])[0] == 200 * 448**2).all()
    with pytest.raises(ValueError, match=r"^dequantize: out is read-only"):
        octile.dequantize((data, scales), out=x)


def test_the_other_byte_order_is_refused():
    with pytest.raises(ValueError, match="native byte order"):
        octile.quantize(numpy.ones((2, 128), ">f4"))


def test_a_prepared_list_follows_an_array_that_was_resized():
    a = octile.quantize(numpy.full((4, 128), 448, "float32"))
    out = numpy.zeros((4, 4), "float32")
    prepared = octile.GemmList([a], [a], out=[out])
    out.resize((1 << 20, 4), refcheck=False)
    with pytest.raises(ValueError, match=r"out has shape \[1048576, 4\]"):
        prepared.run()
    out.resize((4, 4), refcheck=False)
    prepared.run()
    assert (out == 128 * 448**2).all()
