"""Lists of separately allocated products."""

import random

import pytest
import torch

import octile
from oracle import E4M3, product
from support import (
    OUTPUT_DTYPES,
    Guarded,
    assert_same,
    integers,
    per_block,
    per_row,
    powers_of_two,
)

SHAPES = [(5, 136, 256), (300, 7, 100), (0, 8, 128), (70, 0, 128), (9, 40, 0), (260, 384, 1368)]


def check(a, b, dtype=torch.bfloat16, factor=1.0, **options):
    outputs = [Guarded(len(x[0]), len(y[0]), dtype=dtype) for x, y in zip(a, b, strict=True)]
    octile.gemm_list(a, b, out=[output.out for output in outputs], out_scale=factor, **options)
    for output, left, right in zip(outputs, a, b, strict=True):
        output.check(product(left, right) * factor)


def unscaled(rows, k, dtype=E4M3):
    return integers(rows, k, dtype=dtype), None


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES)
def test_mixed_shapes(device, dtype):
    check([per_row(m, k) for m, _, k in SHAPES], [per_block(n, k) for _, n, k in SHAPES], dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_operands(device, dtype):
    a = [unscaled(m, k, dtype) for m, _, k in SHAPES]
    check(a, [unscaled(n, k, dtype) for _, n, k in SHAPES], torch.float32)


@pytest.mark.parametrize("with_1x128_weights", [False, True])
def test_mixed_scalings_and_strides(device, with_1x128_weights):
    a = [per_row(70, 256), (integers(70, 320)[:, :256], None), (integers(256, 70).T, None)]
    b = [unscaled(136, 256), (integers(136, 256), powers_of_two(136, 1))]
    b.append((per_row if with_1x128_weights else per_block)(136, 256))
    check(a, b)


@pytest.mark.parametrize("count", [0, 1, 16, 17, 89, 1024])
def test_any_length(device, count):
    a, b = per_row(count, 3, 128), per_block(count, 16, 128)
    results = octile.gemm_list(list(zip(*a, strict=True)), list(zip(*b, strict=True)))
    assert len(results) == count
    if count:
        assert_same(torch.stack(results), product(a, b))


def test_epilogue_for_each_problem(device):
    a, b = [per_row(150, 128)] * 2, [per_block(256, 128)] * 2
    bias, out = [integers(256, dtype=torch.float32), None], list(torch.ones(2, 150, 256))
    octile.gemm_list(a, b, bias, out, accumulate=True, out_scale=[2, torch.tensor(0.5)])
    assert_same(out[0], (product(a[0], b[0]) + bias[0]) * 2 + 1)
    assert_same(out[1], product(a[0], b[0]) / 2 + 1)


def test_outputs_side_by_side(device):
    a, b = per_row(20, 128), [per_block(64, 128) for _ in range(3)]
    out = torch.empty(20, 192)
    octile.gemm_list([a] * 3, b, out=list(out.split(64, 1)))
    assert_same(out, torch.cat([product(a, weights) for weights in b], 1))


def test_a_prepared_list_sees_new_values(device):
    a, b = [per_row(5, 100), per_row(200, 256)], [per_block(40, 100), per_block(128, 256)]
    prepared = octile.GemmList(a, b)
    for _ in range(3):
        for data, scales in a + b:
            data.copy_(integers(*data.shape))
            scales.copy_(powers_of_two(*scales.shape))
        for result, left, right in zip(prepared.run(), a, b, strict=True):
            assert_same(result, product(left, right))


def test_scratch_is_reused_for_other_lists(device):
    """The allocator hands out the same scratch again, so stale tensor maps would show."""
    lists = [([per_row(m, 256)], [per_block(m + 8, 256)]) for m in range(8, 400, 16)]
    results = [octile.gemm_list(a, b) for a, b in lists]
    for [result], ([a], [b]) in zip(results, lists, strict=True):
        assert_same(result, product(a, b))


def test_many_short_problems_with_e4m3_output(gpu):
    a, b = [unscaled(64, 5120) for _ in range(128)], [unscaled(2048, 5120) for _ in range(128)]
    check(a, b, E4M3, factor=0.25)


@pytest.mark.parametrize("seed", range(6))
def test_a_sample_of_large_problems(gpu, seed):
    draw = random.Random(seed)
    shapes = [
        (draw.randint(128, 8192), 16 * draw.randint(16, 512), 16 * draw.randint(8, 256))
        for _ in range((1, 2, 4, 7, 11, 16)[seed])
    ]
    dtype = (E4M3, torch.bfloat16, torch.float16)[seed % 3]
    a = [unscaled(m, k, dtype) for m, _, k in shapes]
    check(a, [unscaled(n, k, dtype) for _, n, k in shapes], dtype, factor=0.25)


@pytest.mark.parametrize("name", ["a", "b", "bias", "out"])
@pytest.mark.parametrize("change", ["other memory", "other strides", "freed and refilled"])
def test_a_prepared_list_follows_a_tensor_that_is_given_new_data(device, name, change):
    tensors = {
        "a": integers(32, 32),
        "b": integers(32, 32),
        "bias": integers(64, dtype=torch.float32)[:32],
        "out": torch.zeros(32, 32),
    }
    prepared = octile.GemmList(**{key: [tensor] for key, tensor in tensors.items()})
    tensor = tensors[name]
    old, new = tensor.detach(), integers(*tensor.shape, dtype=tensor.dtype)
    if change == "other memory":
        tensor.data = new
    elif change == "other strides":
        tensor.data = old.as_strided(old.shape, (2,) if name == "bias" else (1, 32))
    else:
        storage = tensor.untyped_storage()
        size, _ = storage.nbytes(), storage.resize_(0)
        squatter = torch.full((size,), 0x7F, dtype=torch.uint8)
        storage.resize_(size)
        tensor.copy_(new)
    [result] = prepared.run()
    assert result is tensors["out"]
    assert_same(result, product((tensors["a"], None), (tensors["b"], None)) + tensors["bias"])
    if change == "other memory" and name == "out":
        assert not old.any()
    if change == "freed and refilled":
        assert (squatter == 0x7F).all()


def test_a_prepared_list_keeps_the_memory_that_a_graph_has_captured(gpu):
    a, out = integers(32, 32), torch.zeros(32, 32)
    prepared, graph = octile.GemmList([a], [a], out=[out]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        prepared.run()
    out.data = torch.zeros(32, 32)
    others = [torch.zeros(32, 32) for _ in range(8)]
    graph.replay()
    assert not torch.stack(others).any()


def test_a_prepared_list_refuses_a_tensor_whose_memory_was_freed(device):
    whole = torch.empty(8, 8)
    prepared = octile.GemmList([per_row(4, 128)], [per_block(8, 128)], out=[whole[4:]])
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="out's memory has been freed"):
        prepared.run()
