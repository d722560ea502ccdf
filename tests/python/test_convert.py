"""Converting models in place."""

import copy

import pytest
import torch
from torch.nn import Embedding, Linear, ModuleDict, Sequential
from torch.nn.utils import prune

import oracle
from octile import convert, nn
from oracle import E4M3
from support import assert_same, assert_same_bits


def converted_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]


def small_model():
    body = Sequential(Linear(40, 136), torch.nn.ReLU(), Linear(136, 40, bias=False))
    return ModuleDict({"embedding": Embedding(50, 40), "body": body, "lm_head": Linear(40, 50)})


def test_inference_by_default(device):
    model, x = small_model(), torch.randn(9, 40)
    original = copy.deepcopy(model)
    assert convert(model) is model
    assert converted_names(model) == ["body.0", "body.2"]
    data, scales = oracle.quantize(original.body[0].weight.detach(), 128)
    assert_same(model.body[0].weight.e4m3, data)
    assert_same(model.body[0].weight_scale_inv, scales)
    assert (model.body(x) - original.body(x)).norm() < 0.08 * original.body(x).norm()


def test_filter_and_head(device):
    def has_bias(name, layer):
        return layer.bias is not None

    assert converted_names(convert(small_model(), has_bias)) == ["body.0"]
    model = convert(small_model(), lambda name, layer: name != "body.0", include_head=True)
    assert converted_names(model) == ["body.2", "lm_head"]


def test_an_earlier_optimizer_and_hooks_still_work(device):
    model, seen = small_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.body[0].register_forward_hook(lambda layer, *_: seen.append(type(layer)))
    model.body[2].weight.requires_grad_(False)
    before = copy.deepcopy(model)
    convert(model, trainable=True).body(torch.randn(9, 40)).sum().backward()
    optimizer.step()
    assert seen == [nn.Linear]
    assert model.state_dict().keys() == before.state_dict().keys()
    assert not torch.equal(model.body[0].weight, before.body[0].weight)
    assert torch.equal(model.body[2].weight, before.body[2].weight)


def test_trained_layers_become_inference_layers(device):
    model = ModuleDict({"dense": nn.Linear(40, 24), "experts": nn.GroupedLinear(2, 40, 24)})
    x = torch.randn(9, 40)
    expected = model.dense(x)
    convert(convert(model))
    assert model.dense.weight.e4m3.dtype == model.experts.weight.e4m3.dtype == E4M3
    assert_same(model.dense(x), expected)


@pytest.mark.parametrize("trainable", [False, True])
def test_shared_weights_stay_shared(device, trainable):
    first, second = Linear(40, 40), Linear(40, 40)
    second.weight = first.weight
    model = convert(Sequential(first, second, first), trainable=trainable)
    assert all(isinstance(layer, nn.Linear) for layer in model)
    assert model[0].weight is model[1].weight
    assert model[0] is model[2]


def test_a_tied_layer_is_a_head_and_never_harms_its_embedding(device):
    model = Sequential(Embedding(50, 40), Linear(40, 50))
    model[1].weight = model[0].weight
    table = model[0].weight.clone()
    assert converted_names(convert(model)) == []
    assert convert(model, include_head=True, trainable=True)[1].weight is model[0].weight
    assert convert(model, include_head=True)[1].weight.e4m3.dtype == E4M3
    assert torch.equal(model[0].weight, table)


@pytest.mark.parametrize("name", ["lm_head", "head", "output"])
def test_a_wrapped_model_keeps_its_head(device, name):
    wrapped = torch.compile(ModuleDict({"body": Linear(40, 40), name: Linear(40, 50)}))
    assert converted_names(convert(Sequential(wrapped))) == ["0._orig_mod.body"]


def test_routers_are_left_but_gate_projections_are_not(device):
    def layers(*names):
        return ModuleDict({name: Linear(40, 40) for name in names})

    model = ModuleDict({"mixture": layers("gate", "experts"), "mlp": layers("gate", "router")})
    assert converted_names(convert(model)) == ["mixture.experts", "mlp.gate"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_weights_become_master_weights_and_return_with_the_same_bits(device, dtype):
    model = convert(small_model().to(dtype))
    before = copy.deepcopy(model.state_dict())
    convert(model, trainable=True).body(torch.randn(9, 40)).sum().backward()
    assert model.body[0].weight.grad.any()
    assert_same_bits(convert(model).state_dict(), before)


class Doubled(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_own_forward():
    layer = Linear(8, 8)
    layer.forward = torch.relu
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(8, 8), "its class, Doubled, is not"),
        (lambda: torch.nn.Conv2d(8, 8, 3), "its class, Conv2d, is not"),
        (lambda: prune.identity(Linear(8, 8), "weight"), "its weight is computed"),
        (with_own_forward, "its forward method has been replaced"),
    ],
)
def test_weights_that_must_be_left_are_named(make, reason):
    with pytest.warns(UserWarning, match=f"'0' is left alone, since {reason}.*1 more"):
        assert converted_names(convert(Sequential(make(), make()))) == []


def test_a_lone_layer(device):
    assert isinstance(convert(Linear(40, 24)), nn.Linear)


def test_torchs_encoder_calls_the_converted_layers(device):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 64)
    padding = torch.arange(5).expand(2, 5) > 3
    expected = model(x, src_key_padding_mask=padding)
    with pytest.warns(UserWarning, match="is left alone, since its class"):
        assert converted_names(convert(model)) == ["layers.0.linear1", "layers.0.linear2"]
    with torch.no_grad():
        assert 1e-3 < (model(x, src_key_padding_mask=padding) - expected).abs().max() < 0.2


def test_errors_leave_the_model_alone(device):
    model = Sequential(Linear(8, 8), Linear(8, 8).double())
    with pytest.raises(ValueError, match=r"'1' has dtype torch\.float64"):
        convert(model)
    assert converted_names(model) == []
    with pytest.raises(TypeError, match="function of"):
        convert(model, ["0"])
    with pytest.raises(TypeError, match="model is a OrderedDict"):
        convert(model.state_dict())
