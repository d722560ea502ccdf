"""The gated activation as an option of gemm and grouped_gemm."""

from functools import partial

import pytest
import torch

import octile
import oracle
from octile import Gate, Quantized
from octile._runtime import planner
from oracle import E4M3, blocks, gated, grouped_product, product
from support import (
    BILINEAR,
    OUTPUT_DTYPES,
    SQUARED_RELU,
    Guarded,
    assert_same,
    int32,
    integers,
    one_plan_of_each_kind,
    per_block,
    per_row,
    powers_of_two,
    rows_of,
)


def bilinear(sums):
    return gated(sums, BILINEAR)


class GuardedPair:
    def __init__(self, *shape):
        self.data = Guarded(*shape, dtype=E4M3)
        self.scales = Guarded(*shape[:-1], blocks(shape[-1]), dtype=torch.float32)
        self.out = (self.data.out, self.scales.out)

    def check(self, expected, note="", **rule):
        data, scales = oracle.quantize(expected, **rule)
        self.scales.check(scales, note)
        self.data.check(data, note)


@pytest.mark.parametrize("n", [1, 40, 96, 128, 176, 200, 320])
@pytest.mark.parametrize("m", [5, 300])
def test_every_plan(device, m, n):
    a, b = per_row(m, 400), per_block(2 * n, 400)
    expected = bilinear(product(a, b))
    for plan in one_plan_of_each_kind(lambda: octile.gemm(a, b, gate=BILINEAR)):
        plain, pair = Guarded(m, n, dtype=torch.float32), GuardedPair(m, n)
        with planner.forced(plan):
            octile.gemm(a, b, out=plain.out, gate=BILINEAR)
            octile.gemm(a, b, out=pair.out, gate=BILINEAR, constant_weights=True)
        plain.check(expected, repr(plan))
        pair.check(expected, repr(plan))


def test_the_plans_cover_every_gated_kernel(device):
    a, plans = per_row(5, 256), []
    for n in (128, 176, 200):  # up starts on a long run of scales, a short one, or neither
        b = per_block(2 * n, 256)
        for gate in (BILINEAR, SQUARED_RELU):
            plans += one_plan_of_each_kind(partial(octile.gemm, a, b, gate=gate))
    plans += one_plan_of_each_kind(lambda: octile.gemm(a, per_row(8, 256), gate=SQUARED_RELU))
    assert {plan.kernel for plan in plans} == {
        index for index, kernel in enumerate(planner.kernels()) if kernel.epilogue != "plain"
    }


@pytest.mark.parametrize(
    "gate",
    [
        Gate(),
        Gate(1.702, 1.0, 7.0),
        Gate(limit=0.5),
        Gate(activation="gelu_tanh"),
        Gate(beta=1.0, limit=3.0, activation="gelu_tanh"),
        Gate(activation="relu2"),
        Gate(limit=2.0, activation="relu2"),
    ],
)
def test_the_activation(device, gate):
    a, b = per_row(70, 256), per_block(384, 256)
    a = (a[0], a[1] / 16)
    actual = octile.gemm(a, b, gate=gate, out_dtype=torch.float32)
    torch.testing.assert_close(actual.double(), gated(product(a, b), gate), rtol=2e-5, atol=1e-30)


def test_extreme_gates_stay_finite_and_nan_gets_through(device):
    a, b = (torch.zeros(rows, 128).to(E4M3) for rows in (1, 8))
    bias = torch.tensor([-1e30, 1e30, torch.nan, 1, 2, 2, 2, torch.nan])
    for gate, second in ((Gate(), 2e30), (Gate(limit=64.0), 128)):
        actual = octile.gemm(a, b, bias, gate=gate, out_dtype=torch.float32)
        assert_same(actual, torch.tensor([[0, second, torch.nan, torch.nan]]))


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES)
@pytest.mark.parametrize("n", [136, 131])
def test_bias_and_out_scale_and_accumulate(device, dtype, n):
    a, b, bias = per_row(70, 128), per_block(2 * n, 128), integers(2 * n, dtype=torch.bfloat16)
    output, old = Guarded(70, n, dtype=dtype), integers(70, n, dtype=dtype)
    output.out.copy_(old)
    octile.gemm(a, b, bias, output.out, accumulate=True, out_scale=0.25, gate=BILINEAR)
    output.check(bilinear(product(a, b) + bias).float() / 4 + old.float())


@pytest.mark.parametrize("scales", [(384, 2), (384, 1), (1, 2), (), None])
def test_every_kind_of_weight_scale(device, scales):
    a = per_row(9, 256)
    b = (integers(384, 256), None if scales is None else powers_of_two(*scales))
    actual = octile.gemm(a, b, gate=BILINEAR, out_dtype=torch.float32)
    assert_same(actual, bilinear(product(a, b)))


def concatenated(gate, up):
    data = torch.cat([gate[0].view(torch.uint8), up[0].view(torch.uint8)], -2).view(E4M3)
    return data, torch.cat([gate[1], up[1]], -2)


@pytest.mark.parametrize("n", [1, 40, 96, 128, 160, 192, 200, 352])
def test_halves_that_were_quantized_apart(device, n):
    a, gate, up = per_row(9, 256), per_block(n, 256), per_block(n, 256)
    expected = bilinear(torch.cat([product(a, gate), product(a, up)], -1))
    for apart in (True, None) if n % 128 <= 64 else (True,):
        said = BILINEAR._replace(quantized_apart=apart)
        actual = octile.gemm(a, concatenated(gate, up), gate=said, out_dtype=torch.float32)
        assert_same(actual, expected)


@pytest.mark.parametrize("n", [65, 96, 352])
def test_scales_that_fit_both_cuts_are_refused_until_one_is_named(device, n):
    a, b, ids = per_row(4, 128), per_block(1, 2 * n, 128), int32([[0]] * 4)
    for call in (
        lambda: octile.gemm(a, rows_of(b, 0), gate=Gate()),
        lambda: octile.grouped_gemm(a, b, offsets=int32([4]), gate=Gate()),
        lambda: octile.moe(a, b, per_block(1, 128, n), ids, torch.ones(4, 1)),
    ):
        with pytest.raises(
            ValueError, match=r"whether they were quantized apart .* quantized_apart"
        ):
            call()


@pytest.mark.parametrize("apart", [False, True])
def test_a_cut_that_the_scales_contradict(device, apart):
    b = per_block(384, 128) if apart else concatenated(per_block(192, 128), per_block(192, 128))
    with pytest.raises(ValueError, match=r"quantized_apart is .* which says otherwise"):
        octile.gemm(per_row(4, 128), b, gate=Gate(quantized_apart=apart))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("n", [80, 96, 352])
def test_both_cuts_take_the_kernels_for_block_scales(device, n, apart):
    octile.gemm(per_row(4, 128), per_block(2 * n, 128), gate=Gate(quantized_apart=apart))
    layouts = {planner.kernels()[plan.kernel].layout for plan in planner.candidates()}
    assert layouts == {"swapped", "per_block" if apart else "short_runs"}


@pytest.mark.parametrize("scales", [per_block, per_row])
@pytest.mark.parametrize(("m", "n"), [(5, 40), (300, 200)])
def test_every_plan_without_a_gate_half(device, m, n, scales):
    a, b = per_row(m, 400), scales(n, 400)
    expected = gated(product(a, b), SQUARED_RELU)
    for plan in one_plan_of_each_kind(lambda: octile.gemm(a, b, gate=SQUARED_RELU)):
        pair = GuardedPair(m, n)
        with planner.forced(plan):
            octile.gemm(a, b, out=pair.out, gate=SQUARED_RELU)
        pair.check(expected, repr(plan))


def test_leading_dimensions_and_repacked_weights(device):
    a = tuple(part.transpose(0, 2) for part in per_row(2, 3, 4, 5, 100))
    b = per_block(400, 100)
    pair = GuardedPair(4, 3, 2, 5, 200)
    octile.gemm(a, b, out=pair.out, gate=BILINEAR, power_of_two=True, amax_floor=900.0)
    pair.check(bilinear(product(a, b)), power_of_two=True, floor=900.0)


def test_batches(device):
    a, b = per_row(3, 20, 256), per_block(3, 384, 256)
    result = octile.gemm(a, b, gate=BILINEAR, out_dtype=Quantized)
    assert isinstance(result, Quantized)
    for actual, expected in zip(result, oracle.quantize(bilinear(product(a, b))), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("sizes", [[3, 0, 70, 257, 1], [1, 0, 2, 0, 40]])
@pytest.mark.parametrize("routing", ["offsets", "indices"])
def test_groups(device, sizes, routing):
    ids = torch.arange(5).repeat_interleave(int32(sizes)).int()
    ids = torch.cat([ids, int32([-1] * 4)])
    a, b = per_row(len(ids), 512), per_block(5, 384, 512)
    given = {routing: ids if routing == "indices" else int32(sizes).cumsum(0).int()}
    expected = bilinear(grouped_product(a, b, ids))
    for plan in one_plan_of_each_kind(lambda: octile.grouped_gemm(a, b, gate=Gate(), **given)):
        pair = GuardedPair(len(ids), 192)
        with planner.forced(plan):
            octile.grouped_gemm(a, b, out=pair.out, gate=BILINEAR, **given)
        pair.check(expected, repr(plan))


def test_counts(device):
    a, b, counts = per_row(3, 65, 256), per_block(3, 256, 256), int32([65, 0, 7])
    expected = bilinear(product(a, b))
    expected[torch.arange(65) >= counts[:, None]] = torch.nan
    pair = GuardedPair(3, 65, 128)
    octile.grouped_gemm(a, b, out=pair.out, counts=counts, gate=BILINEAR)
    pair.check(expected)


def test_no_k_gives_the_activation_of_the_bias(device):
    bias = integers(80, dtype=torch.float32)
    actual = octile.gemm(integers(3, 0), integers(80, 0), bias, gate=BILINEAR)
    assert_same(actual, bilinear(bias.double()).expand(3, 40))


def test_bad_arguments(device):
    a, b = per_row(4, 128), per_block(16, 128)
    data, scales = torch.empty(4, 8).to(E4M3), torch.empty(4, 1)
    for arguments, error, message in [
        ({"gate": True}, TypeError, "must be an octile.Gate"),
        ({"gate": Gate(limit=0)}, ValueError, "limit positive"),
        ({"gate": Gate(alpha=torch.nan)}, ValueError, "must be finite"),
        ({"gate": None, "out_dtype": Quantized}, ValueError, "needs gate"),
        (
            {"gate": Gate(activation="gelu")},
            ValueError,
            "is 'gelu'; it must be one of silu",
        ),
        ({"gate": Gate(2.0, activation="gelu_tanh")}, ValueError, "gelu_tanh takes no alpha"),
        ({"gate": Gate(beta=1.0, activation="relu2")}, ValueError, "relu2 takes no beta"),
        ({"b": per_block(15, 128)}, ValueError, "even number of rows"),
        ({"bias": torch.ones(8)}, ValueError, r"bias has shape \[8\]"),
        ({"out": torch.empty(4, 16)}, ValueError, r"must be \[4, 8\]"),
        ({"out": (data, scales.T)}, ValueError, r"out's scales has shape \[1, 4\]"),
        ({"out": (data, a[1])}, ValueError, "out's scales overlaps a's scales"),
        ({"out": (data, scales), "accumulate": True}, ValueError, "cannot accumulate"),
        ({"out": (data, scales), "out_dtype": E4M3}, ValueError, "out is a pair"),
        ({"head_splits": (4, 1, 4)}, ValueError, "gate as well as head_splits"),
    ]:
        with pytest.raises(error, match=f"^gemm: .*{message}"):
            octile.gemm(**{"a": a, "b": b, "gate": Gate(), **arguments})
    with pytest.raises(ValueError, match="zero_padding for a quantized output"):
        octile.grouped_gemm(
            a, per_block(1, 16, 128), offsets=int32([4]), zero_padding=True, gate=Gate(),
            out_dtype=Quantized,
        )  # fmt: skip


def test_the_oracle_s_gelu_is_torch_s():
    g = torch.linspace(-4, 4, 101, dtype=torch.float64)
    actual = gated(torch.cat([g, torch.ones_like(g)]), Gate(activation="gelu_tanh"))
    torch.testing.assert_close(actual, torch.nn.functional.gelu(g, approximate="tanh"))
