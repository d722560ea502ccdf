"""Converting, saving and loading transformers' mixtures of experts."""

import copy
import functools
import json
import pickle

import pytest
import torch

import oracle
from octile import convert, nn
from octile._cli.checkpoint import linear_weights
from oracle import E4M3
from support import assert_near, assert_same, assert_same_bits

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

FORMAT = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
HIDDEN = 160
EXPERTS = "model.layers.1.mlp.experts"

each_family = pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])


def small_model(family, width=192, **options):
    """A dense layer, and then a mixture."""
    own = {
        "qwen3_moe": {"num_experts": 4, "mlp_only_layers": [0], "head_dim": 16},
        "deepseek_v3": {
            "n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 2,
            "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
            "v_head_dim": 16,
        },
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(
        family, vocab_size=64, hidden_size=HIDDEN, intermediate_size=64, num_hidden_layers=2,
        moe_intermediate_size=width, num_experts_per_tok=2, num_attention_heads=2,
        num_key_value_heads=2, initializer_range=0.08, **own[family], **options,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="eager"
    )
    if family == "deepseek_v3":  # in FP32, as in its checkpoints
        mixture(model).gate.e_score_correction_bias = torch.rand(4) / 8
    return model.eval()


def mixture(model):
    return model.model.layers[1].mlp


def tokens():
    return torch.randn(2, 20, HIDDEN).bfloat16()


@torch.no_grad()
def logits(model):
    return model(torch.arange(16)[None]).logits.float()


def write_checkpoint(folder, family, width=192, scales_dtype=torch.float32, edit=None, **options):
    """Quantizes each projection without Octile. Returns the same values in transformers' layers."""
    model = small_model(family, width, **options)
    tensors = dict(model.state_dict())
    gate, up = tensors.pop(f"{EXPERTS}.gate_up_proj").chunk(2, 1)
    for name, stack in {
        "gate": gate,
        "up": up,
        "down": tensors.pop(f"{EXPERTS}.down_proj"),
    }.items():
        for expert, matrix in enumerate(stack):
            # So that gate and up have different scales.
            tensors[f"{EXPERTS}.{expert}.{name}_proj.weight"] = matrix.mul_(
                4 if name == "up" else 1
            )
    for name in [name for name in tensors if "_proj" in name]:
        data, scales = oracle.quantize(tensors[name], 128, power_of_two=True)
        tensors[name].copy_(oracle.values((data, scales)))
        tensors[name], tensors[f"{name}_scale_inv"] = data.contiguous(), scales.to(scales_dtype)
    if edit:
        edit(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors")
    config = copy.deepcopy(model.config)
    config.quantization_config = FORMAT
    config.save_pretrained(folder)
    return model, tensors


@each_family
@pytest.mark.parametrize("width", [128, 192, 200])
def test_a_converted_mixture_matches_the_original(device, family, width):
    original, x = small_model(family, width), tokens()
    block = mixture(convert(copy.deepcopy(original)))
    assert isinstance(block.experts, nn.Experts)
    assert block.experts.gate_up_proj.e4m3.dtype == E4M3
    assert type(block.gate) is type(mixture(original).gate)
    assert_same_bits(block.gate.state_dict(), mixture(original).gate.state_dict())
    if family == "deepseek_v3":
        assert type(block.shared_experts.up_proj) is nn.Linear
    with torch.no_grad():
        assert_near(block(x), mixture(original)(x), 0.09)


@each_family
def test_a_converted_model_generates(device, family):
    model, prompt = convert(small_model(family)), torch.arange(16)[None]
    result = model.generate(
        prompt, min_new_tokens=3, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    assert result.sequences.shape == (1, 19)
    assert_near(result.logits[0], logits(model)[:, -1], 0.02)


@each_family
@pytest.mark.parametrize("trainable", [False, True])
def test_gradients_match_the_original(device, family, trainable):
    original, x, grad = small_model(family), tokens().requires_grad_(), tokens()
    block = mixture(convert(copy.deepcopy(original), trainable=trainable))
    names = [name for name, weight in block.named_parameters() if weight.requires_grad]
    assert "gate.weight" in names
    assert ("experts.down_proj" in names) == trainable
    grads = (
        torch.autograd.grad(part(x), [x, *map(part.get_parameter, names)], grad)
        for part in (block, mixture(original))
    )
    for actual, expected in zip(*grads, strict=True):
        assert_near(actual, expected, 0.15)


@each_family
def test_training_keeps_parameters_and_hooks_and_ends_in_fp8(device, family):
    model, seen = small_model(family), []
    parameters, experts = dict(model.named_parameters()), mixture(model).experts
    experts.register_forward_hook(lambda layer, *_: seen.append(isinstance(layer, nn.Experts)))
    logits(convert(model, trainable=True))
    assert seen == [True]
    assert all(model.get_parameter(name) is value for name, value in parameters.items())
    assert not hasattr(model.config, "quantization_config")
    assert mixture(convert(model)).experts.down_proj.e4m3.dtype == E4M3
    assert not hasattr(convert(model, trainable=True).config, "quantization_config")


def both_blocks(act_fn, trainable=True):
    model = small_model("qwen3_moe", 128).float().eval()
    plain = model.get_submodule(EXPERTS)
    plain.act_fn = act_fn.eval()
    for weight in plain.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    return plain, convert(copy.deepcopy(model), trainable=trainable).get_submodule(EXPERTS)


def assert_alike(converted, plain):
    x = torch.randn(9, HIDDEN, requires_grad=True)
    routing = torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    outputs = [block(x, *routing) for block in (converted, plain)]
    grads = [torch.autograd.grad(y.sum(), x)[0] for y in outputs]
    for actual, expected in (outputs, grads):
        assert (actual - expected).norm() <= 0.1 * expected.norm()


class Scaled(torch.nn.Module):
    _scale = 1

    def forward(self, x):
        return torch.nn.functional.silu(x) * self._scale


def tripled(function):
    return functools.wraps(function)(lambda *arguments: 3 * function(*arguments))


CHANGES = {
    "hook": lambda block: block.act_fn.register_forward_hook(lambda *call: 3 * call[2]),
    "replace": lambda block: setattr(block, "act_fn", torch.nn.Tanh()),
    "setting": lambda block: setattr(block.act_fn, "_scale", 3),
}


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_experts_follow_an_activation_that_changes_after_convert(device, trainable, change):
    plain, converted = both_blocks(Scaled(), trainable)
    for block in (converted, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert block._has_probed_activation()
    for block in (plain, converted):
        CHANGES[change](block)
    assert_alike(converted, plain)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("method", ["forward", "_apply_gate", "act_fn.forward"])
def test_experts_follow_a_class_that_is_patched_later(device, monkeypatch, trainable, method):
    plain, converted = both_blocks(Scaled(), trainable)
    plain.config._experts_implementation = "batched_mm"  # which calls `_apply_gate`
    path, _, name = method.rpartition(".")
    cls = type(plain.get_submodule(path))
    monkeypatch.setattr(cls, name, tripled(getattr(cls, name)))
    assert_alike(converted, plain)


@pytest.mark.parametrize("path", [EXPERTS, "model.layers.1.self_attn.o_proj"])
def test_a_layer_whose_class_is_patched_is_left_alone(monkeypatch, path):
    model = small_model("qwen3_moe")
    cls = type(model.get_submodule(path))
    monkeypatch.setattr(cls, "forward", tripled(cls.forward))
    with pytest.warns(UserWarning, match="forward method"):
        convert(model)
    assert type(model.get_submodule(path)) is cls


@pytest.mark.parametrize("name", ["silu", "gelu_pytorch_tanh"])
def test_compiled_experts_stay_fused(device, name):
    _, converted = both_blocks(transformers.activations.ACT2FN[name], trainable=False)
    arguments = torch.randn(9, HIDDEN), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    assert converted._has_probed_activation()
    torch.compiler.reset()
    compiled = torch.compile(converted, backend="aot_eager", fullgraph=True)
    assert_same(compiled(*arguments), converted(*arguments))


def test_convert_runs_no_hook_of_an_activation():
    act_fn, calls = Scaled(), []
    act_fn.register_forward_hook(lambda *_: calls.append(1))
    both_blocks(act_fn)
    assert not calls


class Remembers(torch.nn.Module):
    def forward(self, x):
        self.penalty = x.abs().mean()
        return torch.nn.functional.silu(x)


def test_an_activation_that_keeps_a_value_is_called(device):
    plain, converted = both_blocks(Remembers())
    assert_alike(converted, plain)
    assert converted.act_fn.penalty.requires_grad


class Drops(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(torch.nn.functional.silu(x), 1.0, self.training)


def test_experts_converted_for_evaluation_keep_their_dropout(device):
    plain, converted = both_blocks(Drops())
    assert converted._has_probed_activation()
    assert not converted.training
    assert_alike(converted.train(), plain.train())


class HasAConstantSigmoid(torch.nn.Module):
    def forward(self, x):
        return x * x.sigmoid().detach()


def test_experts_keep_their_activation_s_own_gradient(device):
    plain, converted = both_blocks(HasAConstantSigmoid())
    assert_alike(converted, plain)


def test_shared_experts_stay_shared(device):
    first, second = (mixture(small_model("qwen3_moe")).experts for _ in range(2))
    second.down_proj = first.down_proj
    convert(torch.nn.ModuleList([first, second]))
    assert first.down_proj is second.down_proj
    assert first.down_proj.e4m3.dtype == E4M3


def test_the_filter_sees_a_block_as_one_layer(device):
    model = convert(small_model("qwen3_moe"), lambda name, layer: name == EXPERTS)
    own = [
        name for name, part in model.named_modules() if isinstance(part, (nn.Experts, nn.Linear))
    ]
    assert own == [EXPERTS]
    assert model.config.quantization_config.items() >= FORMAT.items()


def test_a_filter_written_for_linear_layers_still_works(device):
    model = small_model("qwen3_moe")
    with pytest.warns(UserWarning, match="experts' is left alone, since filter asked for its bias"):
        convert(model, lambda name, layer: layer.bias is None)
    assert not isinstance(mixture(model).experts, nn.Experts)
    assert type(model.model.layers[1].self_attn.q_proj) is nn.Linear


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("down_proj", torch.nn.Parameter(torch.ones(4, 192, HIDDEN)), "do not fit"),
        ("down_proj_bias", torch.nn.Parameter(torch.ones(4, HIDDEN)), "parameters are not just"),
        ("forward", lambda x, *routing: x, "forward method has been replaced"),
    ],
)
def test_an_unusual_block_is_left_alone(attribute, value, reason):
    block = mixture(small_model("qwen3_moe")).experts
    setattr(block, attribute, value)
    with pytest.warns(UserWarning, match=reason):
        assert not isinstance(convert(block), nn.Experts)
    assert type(block.gate_up_proj) is torch.nn.Parameter


def test_an_error_leaves_the_model_alone(device):
    model = small_model("qwen3_moe")
    mixture(model).experts.double()
    with pytest.raises(ValueError, match=r"experts' has dtype torch\.float64"):
        convert(model)
    assert not any(isinstance(part, (nn.Experts, nn.Linear)) for part in model.modules())


@each_family
@pytest.mark.parametrize(
    ("width", "scales_dtype"),
    [(128, torch.bfloat16), (192, torch.float32), (200, torch.float8_e8m0fnu)],
)
def test_a_checkpoint_loads_as_it_is(device, tmp_path, family, width, scales_dtype):
    dequantized, tensors = write_checkpoint(tmp_path, family, width, scales_dtype)
    model, x = nn.from_pretrained(tmp_path, device=device), tokens()
    if scales_dtype == torch.bfloat16:
        tensors |= {name: tensors[name].float() for name in tensors if "scale_inv" in name}
    assert_same_bits(model.state_dict(), tensors)
    with torch.no_grad():
        assert_near(mixture(model)(x), mixture(dequantized)(x), 0.07)


@each_family
def test_a_checkpoint_loads_for_training(device, tmp_path, family):
    dequantized, _ = write_checkpoint(tmp_path, family)
    model = nn.from_pretrained(tmp_path, device=device, dtype=torch.float32, trainable=True)
    assert isinstance(mixture(model).experts, nn.Experts)
    assert_same_bits(model.state_dict(), dequantized.float().state_dict())
    text = torch.arange(16)[None]
    model(text, labels=text).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_deepseek_s_drafting_layer_is_left_out(tmp_path):
    def add_layer(tensors):
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[name.replace(".layers.1.", ".layers.61.")] = tensors[name].clone()

    _, tensors = write_checkpoint(tmp_path, "deepseek_v3", edit=add_layer)
    kept = {name: tensor for name, tensor in tensors.items() if ".61." not in name}
    assert_same_bits(nn.from_pretrained(tmp_path).state_dict(), kept)


@each_family
@pytest.mark.parametrize("width", [192, 200])
@pytest.mark.parametrize("left_out", [[], [EXPERTS]])
def test_a_converted_model_saves_and_loads_with_the_same_bits(
    device, tmp_path, family, width, left_out
):
    model = convert(small_model(family, width), lambda name, layer: name not in left_out)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert stated["modules_to_not_convert"] == [*left_out, "lm_head"]
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert f"{EXPERTS}.3.up_proj.weight" in index

    loaded = nn.from_pretrained(tmp_path, device=device)
    loaded.set_experts_implementation("eager")
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert_same(logits(loaded), logits(model))


@each_family
def test_a_model_that_transformers_loaded_converts_and_saves(device, tmp_path, family):
    """transformers remembers how it fused the experts, and undoes that when it saves."""
    small_model(family).save_pretrained(tmp_path / "bf16")
    with torch.device("cpu"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16")
    convert(model.to(device)).save_pretrained(tmp_path / "fp8")
    loaded = nn.from_pretrained(tmp_path / "fp8", device=device)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert loaded.generate(torch.arange(4)[None], min_new_tokens=2, max_new_tokens=2).shape == (
        1,
        6,
    )


@each_family
def test_transformers_loads_a_trained_model(device, tmp_path, family):
    model = convert(small_model(family), trainable=True)
    model.save_pretrained(tmp_path)
    with torch.device("cpu"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    experts = mixture(loaded).experts.to(device)
    assert_same_bits(experts.state_dict(), mixture(model).experts.state_dict())


def test_the_demo_reads_each_expert_s_matrices(tmp_path):
    dequantized, _ = write_checkpoint(tmp_path, "qwen3_moe")
    weights = dict(linear_weights(str(tmp_path)))
    assert_same(weights[f"{EXPERTS}.3.up_proj"], mixture(dequantized).experts.gate_up_proj[3, 192:])


def widen_down_projections(tensors):
    for expert in range(4):
        key = f"{EXPERTS}.{expert}.down_proj.weight"
        tensors[key] = oracle.values((tensors[key], tensors.pop(f"{key}_scale_inv"))).bfloat16()


UP = f"{EXPERTS}.2.up_proj.weight"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": lambda tensors: tensors.pop(UP)}, "has 7 matrices, not 8"),
        ({"edit": lambda tensors: tensors.pop(f"{UP}_scale_inv")}, "no weight_scale_inv"),
        ({"edit": widen_down_projections}, "only some of .*experts's projections in FP8"),
    ],
)
def test_bad_checkpoints_are_refused(tmp_path, options, message):
    write_checkpoint(tmp_path, "qwen3_moe", **options)
    with pytest.raises(ValueError, match=f"^from_pretrained: .*{message}"):
        nn.from_pretrained(tmp_path)
