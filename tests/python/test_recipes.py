"""Power-of-two scales, and weight gradients in BF16."""

import copy
import functools
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oracle
from octile import convert, nn
from support import assert_same, int32, integers
from training_support import ENDS, Step, assert_all_same, captured

POWERS = nn.Recipe(power_of_two=True)
BF16 = nn.Recipe(bf16_weight_gradient=True)
BOTH = nn.Recipe(power_of_two=True, bf16_weight_gradient=True)


@pytest.mark.parametrize("recipe", [POWERS, BF16, BOTH], ids=["powers", "bf16", "both"])
@pytest.mark.parametrize("kind", ["dense", "transposed", "grouped", "mlp", "experts", "ragged"])
def test_results_follow_the_recipe(device, kind, recipe):
    step = Step(kind, recipe)
    step.check(step.results())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("ends", "meant", "rows"),
    [
        ([0, 1, 1, 20], None, 23),
        ([-3, 9, 4, 99], [0, 9, 9, 23], 23),
        ([1], None, 1),
        ([0, 0], None, 0),
        (list(range(2100)), None, 2100),
    ],
    ids=["unused-rows", "bad-offsets", "one-row", "no-rows", "many-groups"],
)
def test_bf16_gradients_of_unusual_groups(device, ends, meant, rows, dtype):
    layer, cuts = nn.GroupedLinear(len(ends), 8, 3, dtype=dtype, recipe=BF16), meant or ends
    x = integers(rows * 8 + 1, dtype=dtype)[1:].view(rows, 8)  # at an odd address
    grad = integers(3, rows, dtype=dtype).T
    x[cuts[-1] :] = grad[cuts[-1] :] = torch.nan
    [actual] = torch.autograd.grad(layer(x, int32(ends)), layer.weight, grad)
    terms = (grad.double()[:, :, None] * x.double()[:, None]).nan_to_num()
    totals = torch.cat([terms.new_zeros(1, 3, 8), terms.cumsum(0)])
    assert actual.dtype == dtype
    assert_same(actual, totals[[0, *cuts]].diff(dim=0))


def test_bf16_gradients_stay_bf16_under_fp16_autocast(device):
    layer = nn.Linear(8, 8, bias=False, recipe=BF16)
    with torch.autocast(device, torch.float16):
        layer(torch.full((2, 8), 2.0**15)).backward(torch.full((2, 8), 4.0).half())
    assert_same(layer.weight.grad, torch.full((8, 8), 2.0**18))


@pytest.mark.parametrize(("needs_grad", "kept"), [(True, [torch.bfloat16]), (False, [])])
def test_the_input_is_kept_once_and_only_if_needed(device, needs_grad, kept):
    step, saved = Step("dense", BF16), []
    step.layer.requires_grad_(needs_grad)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        step.forward()
    assert [each.dtype for each in saved if each.numel() >= step.x.numel()] == kept


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, reentrant):
    step = Step("grouped", BOTH)
    recomputed = functools.partial(checkpoint, step.layer, use_reentrant=reentrant)
    assert_all_same(step.results(recomputed), step.results())


def test_a_recipe_compiles_to_one_graph(device):
    torch.compiler.reset()
    step = Step("grouped", BOTH, torch.bfloat16)
    compiled = torch.compile(step.layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_all_same(step.results(compiled), step.results())


def test_a_graph_follows_new_offsets(gpu):
    step = Step("grouped", BOTH)
    step.layer.bias = torch.nn.Parameter(torch.zeros(step.layer.weight.shape[:2]))
    step.weights.append(step.layer.bias)
    graph, results = captured(step.results)
    step.routing[0].copy_(int32([0, 7, ENDS[-1], ENDS[-1]]))
    graph.replay()
    assert_all_same(results, step.results())


def test_convert_changes_only_what_it_is_told(device):
    def recipes(**options):
        return [layer.recipe for layer in convert(model, trainable=True, **options)]

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), nn.Linear(8, 8))
    neither = nn.Recipe(power_of_two=False)
    assert recipes(filter=lambda name, _: name == "0", recipe=POWERS) == [POWERS, neither]
    assert recipes(recipe=BF16) == [BOTH, BF16._replace(power_of_two=False)]
    assert recipes()[0] == copy.deepcopy(model)[0].recipe == BOTH
    assert pickle.loads(pickle.dumps(model))[0].recipe == BOTH
    assert recipes(recipe=neither) == [neither, neither]


def test_fp8_weights_follow_the_rule_whenever_they_are_quantized(device):
    plain, values = torch.nn.Linear(136, 8), torch.randn(8, 136)
    expected = oracle.quantize(plain.weight.detach(), 128, power_of_two=True)
    assert_same(convert(plain, recipe=POWERS).weight_scale_inv, expected[1])

    layer = nn.Linear(136, 8, trainable=False)
    before = layer.weight.dequantize()
    assert_same(convert(layer, recipe=POWERS).weight, before)
    layer.weight.copy_(values)
    assert_same(layer.weight_scale_inv, oracle.quantize(values, 128, power_of_two=True)[1])


def test_a_model_is_saved_with_its_rule(tmp_path):
    from tiny_models import tiny_model

    model = convert(tiny_model("llama", num_hidden_layers=1), trainable=True, recipe=BOTH)
    convert(model).save_pretrained(tmp_path)
    loaded = nn.from_pretrained(tmp_path, trainable=True)
    assert loaded.model.layers[0].mlp.up_proj.recipe == POWERS


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("ue8m0", "must be an octile.nn.Recipe"), (nn.Recipe("no"), "power_of_two = 'no'")],
)
def test_bad_recipes_are_refused(recipe, message):
    with pytest.raises(TypeError, match=f"^Experts: .*{message}"):
        nn.Experts(1, 8, 8, recipe=recipe)
    plain = torch.nn.Linear(8, 8)
    with pytest.raises(TypeError, match=f"^convert: .*{message}"):
        convert(plain, recipe=recipe)
    assert type(plain) is torch.nn.Linear
