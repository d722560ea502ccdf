"""moe_choose: against models' own routers, on ties and non-finite logits, and in front of moe."""

import importlib

import pytest
import torch

import octile
import oracle
from cases.case import run_together
from cases.draw import PlainDraw
from cases.operands import PLAIN_DTYPES
from cases.router import MOST_CHOICES, MOST_EXPERTS, choose
from support import assert_same, per_block

INF, NAN = torch.inf, torch.nan
V3 = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "renormalize": True, "scale": 2.5}
V3_CONFIG = {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5}

# The model, its router's class, its configuration, and the same rule in Octile's words.
ROUTERS = {
    "qwen3": (
        "qwen3_moe", "Qwen3MoeTopKRouter",
        {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
        {"renormalize": True},
    ),
    "qwen2": (
        "qwen2_moe", "Qwen2MoeTopKRouter",
        {"num_experts": 60, "num_experts_per_tok": 4, "norm_topk_prob": False},
        {},
    ),
    "mixtral": (
        "mixtral", "MixtralTopKRouter",
        {"num_local_experts": 8, "num_experts_per_tok": 2},
        {"renormalize": True},
    ),
    "deepseek_v3": (
        "deepseek_v3", "DeepseekV3TopkRouter",
        {"n_routed_experts": 256, "num_experts_per_tok": 8, **V3_CONFIG},
        V3,
    ),
    "kimi_k2": (
        "deepseek_v3", "DeepseekV3TopkRouter",
        {"n_routed_experts": 384, "num_experts_per_tok": 8, **V3_CONFIG, "n_group": 1,
         "topk_group": 1},
        {**V3, "groups": 1, "top_groups": 1},
    ),
    "deepseek_v2": (
        "deepseek_v2", "DeepseekV2TopkRouter",
        {"n_routed_experts": 160, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3,
         "topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
        {"groups": 8, "top_groups": 3, "group_score": "max", "scale": 16.0},
    ),
}  # fmt: skip


def models_router(name):
    transformers = pytest.importorskip("transformers")
    model, router, config, _ = ROUTERS[name]
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    made = getattr(module, router)(transformers.AutoConfig.for_model(model, **config))
    made.weight.detach().normal_(std=2 * made.hidden_dim**-0.5)
    return made.requires_grad_(False)


def by_expert(ids, weights):
    ids, order = ids.long().sort(1)
    return ids, weights.float().gather(1, order)


@pytest.mark.parametrize("name", ROUTERS)
def test_makes_the_models_choices(back_end, name):
    torch.manual_seed(0)
    router = models_router(name)
    bias = getattr(router, "e_score_correction_bias", None)
    if bias is not None:
        bias = bias.normal_(std=0.1).to(back_end)
    logits, weights, ids = router(torch.randn(500, router.hidden_dim))
    actual = octile.moe_choose(logits.to(back_end), router.top_k, bias=bias, **ROUTERS[name][3])
    actual, expected = by_expert(*(each.cpu() for each in actual)), by_expert(ids, weights)
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-6, atol=0)


def test_a_bfloat16_model_differs_only_between_equal_logits(back_end):
    torch.manual_seed(0)
    router = models_router("qwen3").bfloat16()
    logits, weights, ids = router(torch.randn(500, router.hidden_dim).bfloat16())
    actual = octile.moe_choose(logits.to(back_end), 8, renormalize=True)
    assert torch.equal(logits.gather(1, actual.ids.cpu().long()), logits.gather(1, ids))
    torch.testing.assert_close(actual.weights.cpu(), weights.float(), rtol=2**-8, atol=0)


RULES = {
    "softmax": {},
    "renormalized": {"renormalize": True},
    "sigmoid": {"scoring": "sigmoid"},
    "max": {"groups": 8, "top_groups": 3, "group_score": "max"},
    "top2_sum": {"groups": 4, "top_groups": 2, "renormalize": True},
    "v3": V3,
}


@pytest.mark.parametrize("experts", [24, 128, 160, 384, 1024, MOST_EXPERTS])
@pytest.mark.parametrize("rule", RULES)
def test_the_gpu_gives_the_cpus_bits(gpu_back_end, rule, experts):
    """In half the rows, the scores are only a few roundings apart."""
    torch.manual_seed(0)
    logits = torch.randn(402, experts) * torch.tensor([[30.0], [2.0], [1e-6], [1e-7]] * 101)[:402]
    logits[0, 5], logits[1, 7], logits[2, 9], logits[3] = NAN, INF, -INF, -INF
    top_k = 40 if experts > 128 else 7
    for dtype in PLAIN_DTYPES:
        for bias in (None, torch.zeros(experts), torch.randn(experts).to(dtype) / 64):
            on_cpu, on_gpu = (
                octile.moe_choose(
                    logits.to(place, dtype),
                    top_k,
                    bias=None if bias is None else bias.to(place),
                    **RULES[rule],
                )
                for place in ("cpu", gpu_back_end)
            )
            for actual, expected in zip(on_gpu, on_cpu, strict=True):
                assert_same(actual.cpu(), expected)


def test_scores_are_accurate_over_their_whole_range(device):
    x = torch.linspace(-86.9, 86.9, 40001)[:, None]
    sigmoid = octile.moe_choose(x, 1, scoring="sigmoid").weights
    torch.testing.assert_close(sigmoid.double(), x.double().sigmoid(), rtol=2**-22, atol=0)
    pairs = torch.cat([torch.zeros_like(x), -x.abs()], 1)
    softmax = octile.moe_choose(pairs, 2).weights
    torch.testing.assert_close(softmax.double(), pairs.double().softmax(1), rtol=2**-22, atol=0)


def chosen(row, top_k, **rule):
    ids, weights = octile.moe_choose(torch.tensor([row], dtype=torch.float32), top_k, **rule)
    return ids[0].tolist(), [str(round(weight, 3)) for weight in weights[0].tolist()]


def test_the_first_of_equals_wins(device):
    row = [-1.0] * 200
    row[170] = row[65] = row[33] = row[2] = 0.0
    row[1] = -0.0
    for rule in ({}, {"bias": torch.zeros(200)}, {"scoring": "sigmoid"}):
        assert chosen(row, 7, **rule)[0] == [1, 2, 33, 65, 170, 0, 3]
    for group_score in ("max", "top2_sum"):
        rule = {"groups": 4, "top_groups": 2, "group_score": group_score}
        assert chosen([0, 0, 1, 2, 2, 1, 1, 2], 4, **rule)[0] == [3, 4, 2, 5]


def test_a_group_may_have_its_best_score_twice(device):
    rule = {"scoring": "sigmoid", "groups": 2, "top_groups": 1}
    assert chosen([9, 0, -9, 2, -9, 2], 1, **rule)[0] == [3]
    assert chosen([9, 0, -9, 2, -9, 2], 1, group_score="max", **rule)[0] == [0]


def test_logits_rank_experts_whose_scores_are_rounded_to_the_same(device):
    assert chosen([-300, 0, -200], 3) == ([1, 2, 0], ["1.0", "0.0", "0.0"])
    assert chosen([30, 50, 40], 2, scoring="sigmoid") == ([1, 2], ["1.0", "1.0"])


SIGMOID = {"scoring": "sigmoid"}


@pytest.mark.parametrize(
    ("row", "rule", "ids", "weights"),
    [
        ([0, 1, NAN, 2], {}, [2, 3], ["nan", "nan"]),
        ([0, INF, -NAN, 2], {"renormalize": True}, [2, 1], ["nan", "nan"]),
        ([0, 1, INF, 2], {}, [2, 3], ["nan", "nan"]),
        ([-INF] * 4, {}, [0, 1], ["nan", "nan"]),
        ([0, 1, INF, 2], {"bias": [0, 0, 0, 9], "renormalize": True}, [0, 1], ["nan", "nan"]),
        ([-INF, -INF, 5, -INF], {}, [2, 0], ["1.0", "0.0"]),
        ([3e38, -3e38, 0, 3e38], {}, [0, 3], ["0.5", "0.5"]),
        ([0, -1, NAN, -2], SIGMOID, [2, 0], ["nan", "0.5"]),
        ([0, -1, NAN, -2], {**SIGMOID, "renormalize": True}, [2, 0], ["nan", "nan"]),
        ([9, 9, NAN, 0], {**SIGMOID, "groups": 2, "top_groups": 1}, [2, 3], ["nan", "0.5"]),
        ([-INF, INF, -INF, -INF], SIGMOID, [1, 0], ["1.0", "0.0"]),
        ([-INF] * 4, {**SIGMOID, "renormalize": True}, [0, 1], ["0.0", "0.0"]),
        ([0] * 4, {**SIGMOID, "bias": [-INF, 0, INF, NAN]}, [3, 2], ["0.5", "0.5"]),
        ([0] * 4, {"bias": [-INF] * 4, "groups": 2, "top_groups": 1}, [0, 1], ["0.25", "0.25"]),
    ],
)
def test_non_finite_values(device, row, rule, ids, weights):
    if "bias" in rule:
        rule = rule | {"bias": torch.tensor(rule["bias"], dtype=torch.float32)}
    assert chosen(row, 2, **rule) == (ids, weights)


@pytest.mark.parametrize("rule", RULES)
def test_any_bits_give_different_experts_and_spoil_only_their_token(device, rule):
    logits, bias = torch.randn(64, 96).bfloat16(), torch.randn(96)
    clean = octile.moe_choose(logits, 9, bias=bias, **RULES[rule])
    logits[::2] = torch.randint(-(2**15), 2**15, (32, 96), dtype=torch.int16).view(torch.bfloat16)
    logits[0], logits[2], logits[4] = NAN, INF, -INF
    spoiled = octile.moe_choose(logits, 9, bias=bias, **RULES[rule])
    ids = spoiled.ids.sort(1).values
    assert ids.min() >= 0
    assert ids.max() < 96
    assert (ids.diff() > 0).all()
    for actual, expected in zip(spoiled, clean, strict=True):
        assert_same(actual[1::2], expected[1::2])


@pytest.mark.parametrize("rule", RULES)
def test_a_token_keeps_its_bits_whatever_the_batch(device, rule):
    logits = torch.randn(4096, 64)
    whole = octile.moe_choose(logits, 6, **RULES[rule])
    for tokens in (1, 31, 33, 128):
        part = octile.moe_choose(logits[-tokens:], 6, **RULES[rule])
        for actual, expected in zip(part, whole, strict=True):
            assert_same(actual, expected[-tokens:])


def test_every_count_of_groups(back_end):
    sizes = [
        (groups, size) for groups in range(1, 33) for size in (1, 2, 7, MOST_EXPERTS // groups)
    ]
    cases = [choose(PlainDraw(0), 5, 9, *each, "sigmoid", has_bias=True) for each in sizes]
    run_together(cases, back_end)


def test_the_most_choices(back_end):
    cases = [
        choose(PlainDraw(0), 3, MOST_CHOICES, 1, experts, "softmax", shared=shared)
        for experts, shared in ((256, 0), (MOST_EXPERTS, 0), (64, 192), (0, 256))
    ]
    run_together(cases, back_end)


def test_shared_experts_run_in_the_layer(device):
    x, logits, share = torch.randn(9, 256), torch.randn(9, 6), torch.rand(9, 1)
    weights = per_block(8, 256, 256), per_block(8, 256, 128)
    options = {"out_dtype": torch.float32, "batch_invariant": True, "check_routing": True}
    choices = octile.moe_choose(logits, 3, scale=2.0, shared_experts=2, shared_weight=share)
    actual = octile.moe(x, *weights, *choices, **options)

    ids, mix = oracle.choose(logits, 3, scale=2.0)
    routed = octile.moe(x, *weights, ids, mix, **options)
    shared = octile.moe(x, *weights, torch.tensor([[6, 7]] * 9), share.expand(9, 2), **options)
    torch.testing.assert_close(actual, routed + shared, rtol=0, atol=1e-5 * actual.abs().max())


@pytest.mark.parametrize("tokens", [1, 700])
def test_a_graph_of_router_and_layer_replays_with_new_logits(gpu, tokens):
    x, logits, bias = torch.randn(tokens, 512).bfloat16(), torch.randn(tokens, 64), torch.rand(64)
    weights = per_block(65, 256, 512), per_block(65, 512, 128)

    def run(pdl):
        choices = octile.moe_choose(logits, 6, bias=bias, shared_experts=1, pdl=pdl, **V3)
        return octile.moe(x, *weights, *choices, residual=x, pdl=pdl)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(pdl=True)
    for _ in range(20):
        logits.normal_()
        graph.replay()
        assert torch.equal(out, run(pdl=False))


def test_bad_arguments_write_nothing(device):
    logits, ids, weights = (
        torch.randn(4, 12),
        torch.full((4, 3), 77).int(),
        torch.full((4, 3), 77.0),
    )
    for arguments, message in [
        ({"logits": logits[0]}, r"logits has shape \[12\]; it must be \[tokens, experts\]"),
        ({"logits": logits.double()}, "logits has dtype float64"),
        ({"logits": torch.ones(4, MOST_EXPERTS + 1)}, f"at most {MOST_EXPERTS} experts"),
        ({"top_k": 13}, "top_k is 13; it must be 0 to 12"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_k": 2**40}, "top_k is 1099511627776"),
        ({"top_k": 4, "groups": 4, "top_groups": 1}, "0 to 3, .* in top_groups groups"),
        ({"scoring": "tanh"}, "scoring is 'tanh'; it must be 'softmax' or 'sigmoid'"),
        ({"group_score": "sum"}, "group_score is 'sum'; it must be 'top2_sum' or 'max'"),
        ({"bias": torch.ones(11)}, r"bias has shape \[11\]; it must be \[12\]"),
        ({"bias": torch.arange(12)}, "bias has dtype int64"),
        ({"groups": 0}, "groups is 0"),
        ({"groups": 5, "top_groups": 2}, "groups is 5; .* divide the 12 experts"),
        ({"logits": torch.ones(4, 66), "groups": 33, "top_groups": 2}, "it must be 1 to 32"),
        ({"groups": 4}, "top_groups is missing"),
        ({"groups": 4, "top_groups": 5}, "top_groups is 5"),
        ({"groups": 4, "top_groups": 0}, "top_groups is 0"),
        ({"groups": 12, "top_groups": 4}, "no group has two experts"),
        ({"scale": NAN}, "scale is nan"),
        ({"shared_experts": -1}, "shared_experts is -1"),
        ({"shared_experts": MOST_CHOICES - 2}, f"at most {MOST_CHOICES} choices a token"),
        ({"shared_experts": 2**31 - 1}, f"at most {MOST_CHOICES} choices a token"),
        ({"shared_weight": 0.5}, "got shared_weight, but shared_experts is 0"),
        ({"shared_weight": INF, "shared_experts": 1}, "shared_weight is inf"),
        ({"shared_weight": torch.ones(4), "shared_experts": 1}, r"shared_weight has shape \[4\]"),
    ]:
        for out in (None, (ids, weights)):
            with pytest.raises(ValueError, match=f"^moe_choose: .*{message}"):
                octile.moe_choose(**{"logits": logits, "top_k": 3, "out": out} | arguments)
    for out, message in [
        ((ids.long(), weights), "out's ids has dtype int64"),
        ((ids, weights[:, :2]), r"out's weights has shape \[4, 2\]; it must be \[4, 3\]"),
        ((ids[:1].expand(4, 3), weights), "out's ids overlaps itself"),
        ((ids, ids.view(torch.float32)), "out's weights overlaps out's ids"),
        ((ids, logits[:, :3]), "out's weights overlaps logits"),
    ]:
        with pytest.raises(ValueError, match=f"^moe_choose: {message}"):
            octile.moe_choose(logits, 3, out=out)
    assert (ids == 77).all()
    assert (weights == 77).all()
