"""What `gemm` does in place of a kernel of its own: quantizing its rows, and adding a residual."""

import pytest
import torch

import octile
from octile._runtime import planner
from oracle import E4M3, product
from support import (
    BILINEAR,
    Guarded,
    assert_same,
    int32,
    integers,
    one_plan_of_each_kind,
    per_block,
    per_row,
)

PLAIN_DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def weights(*shape):
    return octile.quantize(torch.randn(*shape), block=(128, 128))


def assert_as_if_quantized_first(x, w, **rule):
    expected = octile.gemm(octile.quantize(x, **rule), w, out_dtype=torch.float32)
    assert_same(octile.gemm(x, w, out_dtype=torch.float32, **rule), expected)


@pytest.mark.parametrize("dtype", PLAIN_DTYPES)
@pytest.mark.parametrize("m", [1, 2, 3, 8, 16, 17, 200])
@pytest.mark.parametrize(("n", "k"), [(200, 0), (7, 100), (72, 256), (136, 1368), (576, 7168)])
def test_unquantized_rows_give_the_bits_of_quantized_ones(device, dtype, m, n, k):
    assert_as_if_quantized_first(torch.randn(m, k).to(dtype), weights(n, k))


@pytest.mark.parametrize("m", [1, 5])
def test_unquantized_rows_under_every_split(device, m):
    x, w = torch.randn(m, 2048).bfloat16(), weights(200, 2048)
    for plan in one_plan_of_each_kind(lambda: octile.gemm(octile.quantize(x), w)):
        with planner.forced(plan):
            assert_as_if_quantized_first(x, w)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 2048, 2048), (4, 64, 512), (16, 7, 128)])
def test_few_rows_are_quantized_in_the_product_itself(gpu, m, n, k):
    octile.gemm(torch.randn(m, k).bfloat16(), weights(n, k))
    assert planner.kernels()[planner.last_plan().kernel].layout == "quantizing"


@pytest.mark.parametrize("rule", [{"power_of_two": True}, {"amax_floor": 30.0}])
@pytest.mark.parametrize("m", [2, 70])
def test_unquantized_rows_follow_the_scale_rule(device, m, rule):
    assert_as_if_quantized_first(torch.randn(m, 512).bfloat16(), weights(64, 512), **rule)


@pytest.mark.parametrize("m", [4, 70])
def test_extreme_rows(device, m):
    x = torch.randn(m, 512).bfloat16()
    x[0, :128], x[0, 128:256], x[1, 5] = 0, 1e-38, 3e38
    x[2, 130], x[3, 511] = torch.inf, torch.nan
    assert_as_if_quantized_first(x, weights(64, 512))


VIEWS = {
    "vector": lambda x: x[0, 0],
    "batches": lambda x: x,
    "swapped": lambda x: x.transpose(0, 1),
    "sliced": lambda x: x[:, :2, :256],
    "unaligned": lambda x: x[0, :, 1:257],
    "column_major": lambda x: x[0].T.contiguous().T,
    "expanded": lambda x: x[0, :1].expand(3, -1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_unquantized_views(device, view):
    x = VIEWS[view](torch.randn(3, 5, 384).bfloat16())
    assert_as_if_quantized_first(x, weights(72, x.shape[-1]))


@pytest.mark.parametrize("k", [0, 200, 2048])
def test_scattered_rows_are_planned_as_one_matrix(device, k):
    x, w = torch.randn(3, 4, 5, 6, k).bfloat16()[:, :3, :4, :5], weights(72, k)
    assert_as_if_quantized_first(x, w)
    residual = torch.randn(5, 4, 3, 3, 72).permute(3, 2, 1, 0, 4)
    options = {"residual": residual, "out_dtype": torch.float32}
    assert_same(octile.gemm(x, w, **options), octile.gemm(octile.quantize(x), w, **options))


def test_unquantized_batches_groups_and_gates(device):
    x, w = torch.randn(3, 4, 256).bfloat16(), weights(3, 256, 256)
    assert_as_if_quantized_first(x, w)
    calls = [
        (x, lambda a: octile.gemm(a, w, gate=BILINEAR)),
        (x, lambda a: octile.grouped_gemm(a, w, counts=int32([4, 0, 1]))),
        (x[0], lambda a: octile.grouped_gemm(a, w, offsets=int32([1, 1, 3]))),
    ]
    for rows, call in calls:
        assert_same(call(rows), call(octile.quantize(rows)))


@pytest.mark.parametrize("dtype", PLAIN_DTYPES)
@pytest.mark.parametrize("m", [3, 150])
def test_residual_is_added_before_the_one_rounding(device, dtype, m):
    a, b, residual = per_row(m, 256), per_block(328, 256), integers(m, 328, dtype=dtype) * 33
    bias = integers(328, dtype=torch.float32)
    expected = (product(a, b) + bias) * 0.5 + residual
    for plan in one_plan_of_each_kind(lambda: octile.gemm(a, b, residual=residual)):
        output = Guarded(m, 328)
        with planner.forced(plan):
            octile.gemm(a, b, bias, output.out, residual=residual, out_scale=0.5)
        output.check(expected, plan)


@pytest.mark.parametrize("m", [3, 150])
def test_residual_in_place_expanded_and_in_batches(device, m):
    a, b = per_row(2, m, 128), per_block(64, 128)
    stream = integers(m, 2, 64, dtype=torch.bfloat16).transpose(0, 1)
    row = stream[:1, :1].expand(2, m, 64)
    assert_same(octile.gemm(a, b, residual=row), product(a, b) + row)
    expected = product(a, b) + stream
    assert_same(octile.gemm(a, b, out=stream, residual=stream), expected)


def test_refusals(device):
    a, b, memory = per_row(4, 128), per_block(64, 128), torch.zeros(5, 64)
    out, x = memory[:4], torch.randn(4, 128)
    calls = {
        r"residual has shape \[64\]": lambda: octile.gemm(a, b, residual=memory[0]),
        "residual has dtype float8": lambda: octile.gemm(a, b, residual=out.to(E4M3)),
        "out overlaps residual": lambda: octile.gemm(a, b, out=out, residual=memory[1:]),
        "as well as accumulate": lambda: octile.gemm(a, b, None, out, None, True, residual=out),
        "as well as a quantized": lambda: octile.gemm(
            a, b, out_dtype=octile.Quantized, gate=BILINEAR, residual=out[:, :32]
        ),
        "a has dtype float32": lambda: octile.gemm((x, a[1]), b),
        "b has dtype float32": lambda: octile.gemm(x, x),
        "amax_floor": lambda: octile.gemm(x, b, amax_floor=-1.0),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not memory.any()


def test_under_torch_compile(device):
    x, w, residual = torch.randn(3, 256).bfloat16(), weights(64, 256), torch.randn(3, 64).bfloat16()

    def layer(x, residual):
        return octile.gemm(x, w, residual=residual)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same(compiled(x, residual), layer(x, residual))
