"""The expert layer, and its routing and combining steps."""

from functools import partial

import pytest
import torch

import octile
import oracle
from octile._runtime import planner
from oracle import E4M3, gated, grouped_product
from support import (
    BILINEAR,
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


def experts(count, hidden, width):
    return per_block(count, 2 * width, hidden), per_block(count, hidden, width)


SWIGLU = octile.Gate()


def choices(tokens, top_k, count, dtype=torch.int32):
    """Some are dropped, and some repeat."""
    return torch.randint(-1, count, (tokens, top_k), dtype=dtype), torch.rand(tokens, top_k)


def reference(x, w_gate_up, w_down, ids, weights, gate=SWIGLU, biases=(None, None)):
    """In FP64, apart from the two quantizations."""
    flat = ids.flatten().long()
    dropped = (flat < 0) | (flat >= len(w_down[0]))

    def layer(operand, experts, bias):
        sums = grouped_product(operand, experts, flat)
        return sums if bias is None else sums + bias[flat.clamp(0, len(bias) - 1)]

    tokens = x if isinstance(x, tuple) else oracle.quantize(x)
    repeated = oracle.values(tokens).repeat_interleave(ids.shape[1], 0), None
    activations = oracle.quantize(gated(layer(repeated, w_gate_up, biases[0]), gate))
    rows = torch.where(dropped, -1, torch.arange(len(flat))).view(ids.shape)
    return oracle.combine(layer(activations, w_down, biases[1]), rows, weights)


def assert_close(actual, expected, tolerance):
    """Each element, against its token's typical size."""
    allowed = tolerance * (expected.abs() + expected.abs().mean(1, keepdim=True))
    assert ((actual.double() - expected).abs() <= allowed).all()


def by_steps(x, w_gate_up, w_down, ids, weights, residual=None):
    tokens, offsets, rows = octile.moe_route(x, ids, len(w_down[0]))
    activations = octile.grouped_gemm(
        tokens, w_gate_up, offsets=offsets, gate=octile.Gate(), out_dtype=octile.Quantized
    )
    y_dtype = torch.float32 if x.dtype == torch.float32 else None
    y = octile.grouped_gemm(activations, w_down, offsets=offsets, out_dtype=y_dtype)
    return octile.moe_combine(y, rows, weights, residual=residual, out_dtype=x.dtype)


def check_route(x, ids, count, local_ids=None, **options):
    tokens, offsets, rows = octile.moe_route(x, ids, count, **options)
    expected_offsets, expected_rows = oracle.route(ids if local_ids is None else local_ids, count)
    assert offsets.tolist() == expected_offsets.tolist()
    assert torch.equal(rows.long(), expected_rows)
    kept = expected_rows >= 0
    source = x if isinstance(x, tuple) else oracle.quantize(x)
    for actual, expected in zip(tokens, source, strict=True):
        assert_same(actual.float()[expected_rows[kept]], expected.float()[kept.nonzero()[:, 0]])


@pytest.mark.parametrize(
    ("tokens", "top_k", "count", "hidden"),
    [
        (1, 8, 256, 2304),
        (64, 8, 33, 100),
        (65, 8, 33, 128),  # the first that a kernel of its own sorts
        (3001, 6, 100, 8),
        (5003, 8, 600, 8),  # several full clusters
        (5, 256, 3000, 1),
        (700, 1, 1, 130),
        (700, 2, 0, 16),
        (0, 8, 20, 128),
        (4, 0, 20, 128),
        (4, 2, 20, 0),
    ],
)
@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_route(device, tokens, top_k, count, hidden, id_type):
    ids = torch.randint(-2, count + 2, (tokens, top_k), dtype=id_type)
    check_route(torch.randn(tokens, hidden).bfloat16(), ids, count)


@pytest.mark.parametrize("tokens", [9, 400])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_route_takes_views_and_a_map(device, tokens, dtype):
    expert_map = int32([3, -1, 0, 9, 2, 1, -1, 0] * 2)[::2]
    ids = torch.randint(-1, 9, (6, tokens)).T[:, ::2]
    ids[0, 0] = 2**32 + 1
    known = (ids >= 0) & (ids < 8)
    local_ids = torch.where(known, expert_map[ids.clamp(0, 7)], -1)
    check_route(torch.randn(200, tokens, dtype=dtype).T, ids, 4, local_ids, expert_map=expert_map)


def test_route_keeps_the_bits_of_quantized_tokens(device):
    data = torch.randint(0, 256, (30, 300), dtype=torch.uint8).view(E4M3)
    check_route((data, torch.rand(3, 30).T), choices(30, 4, 6)[0], 6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("top_k", "hidden"), [(8, 2304), (11, 100), (1, 3), (0, 16)])
def test_combine(device, dtype, top_k, hidden):
    y = integers(50, hidden, dtype=dtype) * 37
    rows, weights = torch.randint(-2, 53, (9, top_k)).int(), powers_of_two(top_k, 9).T.to(dtype)
    weights[(rows < 0) | (rows >= 50)] = torch.nan
    output = Guarded(9, hidden, dtype=dtype)
    octile.moe_combine(y, rows, weights, out=output.out)
    output.check(oracle.combine(y, rows, weights))


def test_combine_adds_in_top_k_order(device):
    y = torch.tensor([[2.0**24], [1], [-(2.0**24)]])
    sums = octile.moe_combine(y, int32([[0, 1, 2], [0, 2, 1]]), torch.ones(2, 3))
    assert sums.flatten().tolist() == [0, 1]


def test_the_residual_is_added_last_and_before_the_rounding(device):
    y = torch.tensor([[256.0], [1], [2.0**24], [-(2.0**24)]])
    rows, residual = int32([[0, 1], [2, 3], [-1, -1]]), torch.tensor([[1.0], [1], [3]])
    sums = octile.moe_combine(
        y, rows, torch.ones(3, 2), residual=residual, out_dtype=torch.bfloat16
    )
    assert sums.flatten().tolist() == [258, 1, 3]


@pytest.mark.parametrize("tokens", [2, 200])
def test_the_tokens_may_be_the_residual_and_the_output(device, tokens):
    x = (torch.randn(tokens, 512) / 64).bfloat16()
    arguments = (x, *experts(8, 512, 192), *choices(tokens, 4, 8))
    expected = by_steps(*arguments, residual=x)
    assert not torch.equal(expected, by_steps(*arguments))
    assert_same(octile.moe(*arguments, residual=x), expected)
    assert_same(octile.moe(*arguments, residual=x, out=x), expected)


def checked_calls(ids, **options):
    """Of four tokens and three experts, each with its output, which starts as NaN."""
    x, out = torch.ones(4, 128), torch.full((4, 128), torch.nan)
    layer = (x, *experts(3, 128, 64), ids, torch.ones(ids.shape))
    yield partial(octile.moe, *layer, out=out, check_routing=True, **options), out
    routed = octile.moe_route(x, ids, 3)
    scales = routed.tokens.scales.fill_(torch.nan)
    yield partial(octile.moe_route, x, ids, 3, out=routed, check_routing=True, **options), scales


@pytest.mark.parametrize(
    ("bad_id", "expert_map", "message"),
    [
        (3, None, r"topk_ids\[2, 1\] is 3; it must be -1 to 2"),
        (-7, None, r"topk_ids\[2, 1\] is -7"),
        (2**32, None, r"topk_ids\[2, 1\] is 4294967296"),
        (5, [0, -1, 1, 2, -1], r"topk_ids\[2, 1\] is 5; it must be -1 to 4"),
        (0, [0, -1, 3, -2], r"expert_map\[2\] is 3; it must be -1 to 2"),
        (0, [0, -2, 1], r"expert_map\[1\] is -2"),
    ],
)
def test_check_routing_names_the_first_bad_entry(device, bad_id, expert_map, message):
    ids = torch.tensor([[0, 2, 1, bad_id], [-1, 1, bad_id, 0]]).T
    for call, written in checked_calls(ids, expert_map=expert_map and int32(expert_map)):
        with pytest.raises(ValueError, match=f"^check_routing: {message}"):
            call()
        assert written.isnan().all()


def test_check_routing_reads_only_its_own_elements(device):
    ids = int32([[0, 99, 4], [-1, 99, 1], [3, 99, 3], [2, 99, -1]])[:, ::2]
    for call, written in checked_calls(ids, expert_map=int32([2, 9, -1, 9, 0, 9, 1, 9, -1])[::2]):
        call()
        assert not written[0].isnan().any()


@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(1, 1024, 256), (7, 256, 192), (300, 256, 128), (40, 100, 72)]
)
def test_matches_the_reference(device, tokens, hidden, width):
    arguments = (per_row(tokens, hidden), *experts(6, hidden, width), *choices(tokens, 3, 6))
    biases = integers(6, 2 * width, dtype=torch.float32), integers(6, hidden, dtype=torch.float32)
    output = Guarded(tokens, hidden, dtype=torch.float32)
    octile.moe(
        *arguments, gate=BILINEAR, gate_up_bias=biases[0], down_bias=biases[1], out=output.out
    )
    assert_close(output.out, reference(*arguments, BILINEAR, biases), 2e-3)
    output.check(output.out.clone())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [2, 200])
def test_is_its_steps_to_the_bit(device, dtype, tokens):
    x = (torch.randn(tokens, 512) / 64).to(dtype)
    arguments = (x, *experts(8, 512, 192), *choices(tokens, 4, 8, torch.int64))
    actual = octile.moe(*arguments)
    assert actual.dtype == dtype
    assert_same(actual, by_steps(*arguments))
    # An activation on the edge between two e4m3 values may fall either way.
    assert_close(actual, reference(*arguments), 0.1)
    assert_same(octile.moe(*arguments, out=x), actual)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "width"),
    [(1, 8, 7168, 256), (1, 2, 256, 4096), (2, 1, 192, 7168), (3, 9, 2048, 768), (4, 8, 1040, 208)],
)
def test_few_tokens_split_their_sums_as_the_steps_do(device, tokens, top_k, hidden, width, dtype):
    """Values that are not exact, so that the order of a sum shows."""
    x = octile.quantize(torch.randn(tokens, hidden))
    weights = [
        octile.quantize(torch.randn(9, rows, k) / k**0.5, (128, 128))
        for rows, k in ((2 * width, hidden), (hidden, width))
    ]
    ids, mix = torch.rand(tokens, 9).topk(top_k).indices, torch.rand(tokens, top_k)
    gate = octile.Gate(quantized_apart=False)
    tokens, offsets, rows = octile.moe_route(x, ids, 9)
    activations = octile.grouped_gemm(
        tokens, weights[0], offsets=offsets, gate=gate, out_dtype=octile.Quantized
    )
    y = octile.grouped_gemm(activations, weights[1], offsets=offsets, out_dtype=dtype)
    actual = octile.moe(x, *weights, ids, mix, gate=gate, out_dtype=dtype)
    assert_same(actual, octile.moe_combine(y, rows, mix))


@pytest.mark.parametrize("tokens", [2, 90])
def test_every_plan_of_the_second_product(device, tokens):
    """It alone reads its routing, and loads its weights, before the previous kernel has ended."""
    arguments = (per_row(tokens, 400), *experts(40, 400, 272), *choices(tokens, 3, 40))
    expected = reference(*arguments, BILINEAR)
    output = Guarded(tokens, 400, dtype=torch.float32)

    def run():
        octile.moe(*arguments, gate=BILINEAR, out=output.out)

    for plan in one_plan_of_each_kind(run):
        output.out.fill_(torch.nan)
        with planner.forced(plan):
            run()
        assert planner.last_plan() == plan
        assert_close(output.out, expected, 2e-3)


def test_ranks_with_a_map_add_up_to_the_whole(device):
    x, weights, chosen = per_row(20, 128), experts(8, 128, 64), choices(20, 3, 8)
    parts = []
    for local in (slice(0, 5), slice(5, 8)):
        expert_map = torch.full((8,), -1, dtype=torch.int32)
        expert_map[local] = torch.arange(local.stop - local.start)
        mine = (rows_of(operand, local) for operand in weights)
        parts.append(octile.moe(x, *mine, *chosen, expert_map=expert_map, out_dtype=torch.float32))
    whole = octile.moe(x, *weights, *chosen, out_dtype=torch.float32)
    assert_close(sum(parts), whole.double(), 1e-6)


def test_all_tokens_on_one_expert(device):
    arguments = (
        per_row(400, 128),
        *experts(9, 128, 128),
        torch.full((400, 2), 8),
        torch.rand(400, 2),
    )
    actual = octile.moe(*arguments, gate=BILINEAR, out_dtype=torch.float32)
    assert_close(actual, reference(*arguments, BILINEAR), 2e-3)


@pytest.mark.parametrize(
    ("tokens", "top_k", "count", "hidden", "width"),
    [
        (0, 2, 3, 128, 64),
        (5, 0, 3, 128, 64),
        (5, 2, 0, 128, 64),
        (5, 2, 3, 0, 64),
        (5, 2, 3, 128, 0),
    ],
)
def test_nothing_to_do(device, tokens, top_k, count, hidden, width):
    output = Guarded(tokens, hidden)
    ids, weights = torch.zeros(tokens, top_k).int(), torch.ones(tokens, top_k)
    octile.moe(
        torch.ones(tokens, hidden), *experts(count, hidden, width), ids, weights, out=output.out
    )
    output.check(torch.zeros(tokens, hidden))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_spoils_only_itself(device, poison):
    x, weights = torch.randn(90, 256).bfloat16(), experts(4, 256, 192)
    chosen = torch.randint(0, 4, (90, 2)), torch.rand(90, 2)
    expected = octile.moe(x, *weights, *chosen)
    x[17, 200], expected[17] = poison, torch.nan
    assert_same(octile.moe(x, *weights, *chosen), expected)


def test_a_token_keeps_its_bits_whatever_the_batch(device):
    x, weights, chosen = torch.randn(150, 1024), experts(4, 1024, 128), choices(150, 2, 4)
    chosen[0][0] = int32([3, 1])
    first = [
        octile.moe(x[:m], *weights, *rows_of(chosen, slice(m)), batch_invariant=True)[0]
        for m in (1, 33, 150)
    ]
    assert_same(first[0], first[1])
    assert_same(first[0], first[2])


@pytest.mark.parametrize("tokens", [3, 700])
def test_a_graph_replays_with_new_routing(gpu, tokens):
    x, weights = torch.randn(tokens, 1024).bfloat16(), experts(40, 1024, 192)
    ids, mix = choices(tokens, 6, 40)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = octile.moe(x, *weights, ids, mix)
    for _ in range(5):
        ids.copy_(choices(tokens, 6, 40)[0])
        x.normal_()
        expected = by_steps(x, *weights, ids, mix)
        for _ in range(20):
            graph.replay()
            assert torch.equal(out, expected)


@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (8, 2), (40, 4), (2000, 5)])
def test_launches_and_scratch(gpu, tokens, launches):
    arguments = (
        torch.randn(tokens, 512).bfloat16(),
        *experts(64, 512, 128),
        *choices(tokens, 8, 64),
    )
    out = octile.moe(*arguments)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        octile.moe(*arguments, out=out)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == launches
    assert torch.cuda.max_memory_allocated() - before < 1.25 * tokens * 8 * (2 * 512 + 128)


def test_large_outputs_are_added_up_in_slabs(device):
    """The experts' outputs would take 600 MB at once. Most choices are dropped, to save time."""
    tokens, top_k, hidden = 2048, 64, 1160
    ids = torch.full((tokens, top_k), -1)
    ids[:, ::32] = torch.randint(3, (tokens, 2))
    x, mix = per_row(tokens, hidden), torch.rand(tokens, top_k)
    arguments = (x, *experts(3, hidden, 16), ids, mix)
    bias, residual = integers(3, hidden, dtype=torch.float32), torch.randn(tokens, hidden)
    options = {"gate": BILINEAR, "down_bias": bias, "out_dtype": torch.float32}
    whole = octile.moe(*arguments, **options, residual=residual)
    narrow = (*arguments[:3], ids[:, ::32], mix[:, ::32])
    assert_same(whole, octile.moe(*narrow, **options, residual=residual))


def test_bad_arguments(device):
    w_gate_up, w_down = experts(3, 256, 64)
    ids, weights = choices(4, 2, 3)
    good = {"x": torch.ones(4, 256), "w_gate_up": w_gate_up, "w_down": w_down}
    good |= {"topk_ids": ids, "topk_weights": weights}
    rows = torch.ones(5, 256)
    for arguments, message in [
        ({"x": torch.ones(2, 2, 256)}, r"x has shape \[2, 2, 256\]"),
        ({"x": (torch.ones(4, 256), torch.ones(4, 2))}, "only float8_e4m3fn data may"),
        ({"w_gate_up": per_block(3, 256, 128)}, "is it transposed"),
        ({"w_gate_up": torch.ones(3, 128, 256)}, "w_gate_up has dtype float32"),
        ({"w_down": per_block(3, 64, 256)}, r"w_down has shape .* must be \[3, 256, 64\]"),
        ({"w_down": (w_down[0], torch.ones(3, 3, 1))}, "w_down's scales has shape"),
        ({"topk_ids": ids[:3]}, r"topk_ids must be \[4, top_k\]"),
        ({"topk_ids": weights}, "topk_ids has dtype float32"),
        ({"topk_ids": ids[:, :1].expand(4, 257)}, "at most 256 choices a token"),
        ({"topk_weights": weights[:, :1]}, r"topk_weights has shape \[4, 1\]"),
        ({"expert_map": torch.arange(3)}, "expert_map has dtype int64"),
        ({"down_bias": torch.ones(3, 64)}, r"down_bias has shape \[3, 64\]"),
        ({"out": torch.ones(1, 256).expand(4, 256)}, "out overlaps itself"),
        ({"residual": torch.ones(256)}, r"residual has shape \[256\]; it must be \[4, 256\]"),
        ({"residual": torch.ones(4, 256).int()}, "residual has dtype int32"),
        ({"residual": rows[1:], "out": rows[:4]}, "out overlaps residual"),
        ({"amax_floor": -1.0}, "amax_floor is -1"),
    ]:
        with pytest.raises(ValueError, match=f"^moe: .*{message}"):
            octile.moe(**good | arguments)
    with pytest.raises(ValueError, match="moe_route: num_experts is -1"):
        octile.moe_route(good["x"], ids, -1)
    with pytest.raises(ValueError, match="moe_combine: rows is not contiguous"):
        octile.moe_combine(good["x"], ids.T.contiguous().T, weights)
    with pytest.raises(ValueError, match="moe_combine: out overlaps y"):
        octile.moe_combine(good["x"], ids, weights, out=good["x"])


def test_an_expert_s_output_may_pass_float16_s_range(device):
    """Each expert gives 2^17, and a share of 2^-4."""
    x, ids, mix = torch.ones(3, 128).half(), int32([[0, 1]] * 3), torch.full((3, 2), 2.0**-4)
    gate_up = torch.zeros(2, 256, 128).to(E4M3), None
    down = torch.ones(2, 128, 128).to(E4M3), torch.full((2, 1, 1), 2.0**5)
    options = {"gate": BILINEAR._replace(beta=0.0), "power_of_two": True}
    bias = torch.full((256,), 8.0)
    expected = torch.full_like(x, 2.0**14)
    assert_same(octile.moe(x, gate_up, down, ids, mix, gate_up_bias=bias, **options), expected)

    tokens, offsets, rows = octile.moe_route(x, ids, 2)
    activations = octile.grouped_gemm(
        tokens, gate_up, bias, offsets=offsets, out_dtype=octile.Quantized, **options
    )
    y = octile.grouped_gemm(activations, down, offsets=offsets)
    assert_same(octile.moe_combine(y, rows, mix, out_dtype=x.dtype), expected)
