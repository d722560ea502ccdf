"""Converted models in the workflows of transformers and accelerate."""

import copy
import json
import pickle
import warnings

import pytest
import torch

import octile
import oracle
from octile import Gate, convert, nn
from support import assert_near, assert_same, assert_same_bits

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
safetensors = pytest.importorskip("safetensors.torch")

import model_walk  # noqa: E402
import tiny_models  # noqa: E402
from tiny_models import load_without_octile, logits, tiny_model  # noqa: E402

# `make test-models` walks all the others too.
READ_BY_TRANSFORMERS = [
    "deepseek_v2", "glm4_moe", "gpt2", "minimax_m2", "mixtral", "olmoe", "qwen2_moe", "qwen3_next",
]  # fmt: skip


def layers_of(model):
    return {
        name: layer
        for name, layer in model.named_modules()
        if getattr(layer, "trainable", None) is not None
    }


def experts_of(model):
    return next(layer for layer in model.modules() if hasattr(layer, "_apply_gate"))


def load(folder, **options):
    return nn.from_pretrained(folder, attn_implementation="eager", **options)


@pytest.mark.parametrize("family", [*READ_BY_TRANSFORMERS, "gpt_oss"])
def test_a_family_converts_saves_and_loads(device, tmp_path, family):
    verdict = "right" if family in READ_BY_TRANSFORMERS else "refused by name"
    assert model_walk.walk(family, tmp_path)[:3] == ("whole", verdict, verdict)


@pytest.mark.parametrize(
    ("family", "changes", "gate"),
    [
        ("olmoe", {}, Gate(quantized_apart=True)),
        ("olmoe", {"hidden_act": "gelu_pytorch_tanh"}, Gate(1, 0, None, "gelu_tanh", True)),
        ("olmoe", {"hidden_act": "gelu"}, None),
        ("gpt_oss", {"intermediate_size": 200}, Gate(1.702, 1, 7, quantized_apart=True)),
        ("nemotron_h", {"layers_block_type": ["moe"]}, Gate(activation="relu2")),
    ],
)
def test_experts_are_one_call_of_moe_if_it_has_their_activation(
    device, monkeypatch, family, changes, gate
):
    original, gates, moe = experts_of(tiny_model(family, **changes)), [], octile.moe
    monkeypatch.setattr(octile, "moe", lambda *a, **k: gates.append(k["gate"]) or moe(*a, **k))
    block = convert(copy.deepcopy(original))
    original.load_state_dict({name: value.clone() for name, value in block.named_parameters()})
    x, routing = 4 * torch.randn(40, 128), torch.rand(40, 3).topk(2)[::-1]
    with torch.no_grad():
        assert_near(block(x, *routing), original(x, *routing), 0.06)
    assert gates == ([gate] if gate else [])

    grad, master = torch.randn(40, 128), convert(copy.deepcopy(original), trainable=True)
    grads = (
        torch.autograd.grad(b(x / 4, *routing), list(b.parameters()), grad)
        for b in (master, original)
    )
    for actual, expected in zip(*grads, strict=True):
        assert_near(actual, expected, 0.1)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_rearranged_weights_keep_their_meaning_in_state_dicts_and_copies(device, family):
    model, other = convert(tiny_model(family)), convert(tiny_model(family))
    assert all(entry.is_contiguous() for entry in model.state_dict().values())
    for key, entry in other.state_dict().items():
        entry.copy_(model.state_dict()[key])
    for twin in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(logits(twin), logits(model))


@pytest.mark.parametrize("width", [128, 200])
def test_experts_that_are_stored_whole_keep_their_bits(device, tmp_path, width):
    original = tiny_model("granitemoe", intermediate_size=width)
    tensors = dict(original.state_dict())
    for key in [key for key in tensors if ".experts." in key]:
        data, scales = oracle.quantize(tensors[key], 128)
        tensors[key].copy_(oracle.values((data, scales)))
        tensors[key], tensors[f"{key}_scale_inv"] = data.contiguous(), scales.contiguous()
    original.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    original.config.save_pretrained(tmp_path)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")

    model = load(tmp_path, device=device)
    x, routing = torch.randn(40, 128), torch.rand(40, 3).topk(2)[::-1]
    with torch.no_grad():
        assert_near(experts_of(model)(x, *routing), experts_of(original)(x, *routing), 0.06)
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(load(tmp_path / "again", device=device).state_dict(), tensors)


COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "FP8_BLOCK": {
            "weights": {
                "num_bits": 8, "type": "float", "symmetric": True, "strategy": "block",
                "block_structure": [128, 128],
            },
        },
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        *((family, {}) for family in READ_BY_TRANSFORMERS if family != "gpt2"),
        ("minimax_m2", {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]}),
        ("mixtral", COMPRESSED_TENSORS),
    ],
)
def test_a_checkpoint_under_its_family_s_own_names_loads(device, tmp_path, family, stated):
    """As publishers make them: transformers' own files, quantized a matrix at a time."""
    tiny_model(family).save_pretrained(tmp_path)
    stored = safetensors.load_file(file := tmp_path / "model.safetensors", device)
    plain = {key: tensor.clone() for key, tensor in stored.items()}
    tensors, suffix = dict(plain), "_scale" if "config_groups" in stated else "_scale_inv"
    for key, weight in plain.items():
        if ".layers." in key and weight.ndim == 2 and min(weight.shape) >= 64:
            data, scales = oracle.quantize(weight, 128)
            tensors[key], tensors[key + suffix] = data.contiguous(), scales.contiguous()
            weight.copy_(oracle.values((data, scales)))
    safetensors.save_file(plain, file)
    expected = load_without_octile(tmp_path)

    config = copy.deepcopy(expected.config)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]} | stated
    config.save_pretrained(folder := tmp_path / "fp8")
    safetensors.save_file(tensors, folder / file.name)
    model = load(folder, device=device)
    assert not experts_of(model).trainable
    for name, weight in expected.named_parameters():
        assert_same(model.get_parameter(name), weight, name)
    assert_near(logits(model), logits(expected), model_walk.LOGITS_ERROR)


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [False, True])
def test_a_converted_model_compiles_to_one_graph(device, trainable):
    torch.compiler.reset()
    model = convert(tiny_model("mixtral", num_hidden_layers=1), trainable=trainable)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same(logits(compiled), logits(model))


def test_converted_layers_are_described_when_their_model_is_saved(device, tmp_path):
    model = tiny_model("mixtral")
    convert(model.model.layers[1:])
    model.save_pretrained(tmp_path)
    assert_same_bits(load(tmp_path, device=device).state_dict(), model.state_dict())
    with tiny_models.transformers_as_on_a_gpu():
        assert_near(logits(load_without_octile(tmp_path)), logits(model), 0.06)


def test_a_given_state_dict_is_what_is_saved(device, tmp_path):
    model, other = convert(tiny_model("mixtral")), convert(tiny_model("mixtral"))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same_bits(load(tmp_path, device=device).state_dict(), other.state_dict())


def test_blocks_that_transformers_would_cut_wrongly_are_refused_by_it(device, tmp_path):
    convert(tiny_model("llama", intermediate_size=192)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"down_proj.weight, so load this with octile\.nn"):
        load_without_octile(tmp_path)


def test_a_shared_config_is_not_marked(device, tmp_path):
    config = tiny_models.tiny_config("llama")
    plain, model = (transformers.LlamaForCausalLM(config) for _ in range(2))
    convert(model)
    assert model.model.config is model.config
    assert model.config.quantization_config["quant_method"] == "fp8"
    plain.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_model_built_on_meta_is_initialized(device, family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_models.tiny_config(family))
    convert(model).to_empty(device=device).init_weights()
    weights = [weight for weight in model.parameters() if isinstance(weight, nn.Fp8Weight)]
    assert len(weights) >= 8
    # GPT-2 draws its output projections at half the size.
    assert all(round(weight.std().item(), 3) in (0.02, 0.01) for weight in weights)


def test_parameters_are_counted_and_memory_is_not_overstated(device):
    model = tiny_model("mixtral", torch.bfloat16)
    count, footprint = model.num_parameters(), model.get_memory_footprint()
    assert convert(model).num_parameters() == count
    assert model.get_memory_footprint() < 0.55 * footprint
    assert (model.dtype, model.half().dtype, model.float().dtype) == (
        torch.bfloat16,
        torch.float16,
        torch.float32,
    )


@pytest.mark.parametrize(
    ("family", "router"), [("afmoe", "gate"), ("qwen2_moe", "shared_expert_gate")]
)
def test_a_wrapped_model_keeps_its_routers_and_its_head(device, family, router):
    model = convert(torch.nn.ModuleDict({"policy": tiny_model(family), "value": torch.nn.ReLU()}))
    left = {name for name, part in model.named_modules() if type(part) is torch.nn.Linear}
    assert {name.rpartition(".")[2] for name in left} == {router, "lm_head"}


def test_mamba_reads_its_weights_directly(device):
    original = tiny_model("mamba")
    assert_near(logits(convert(copy.deepcopy(original))), logits(original), 0.1)


def test_t5_keeps_what_it_wants_in_fp32(device, tmp_path):
    original = tiny_model("t5", auto=transformers.AutoModelForSeq2SeqLM, is_decoder=False)
    model = convert(copy.deepcopy(original), include_head=True)
    assert {name.rpartition(".")[2] for name in layers_of(model)} == {
        "q",
        "k",
        "v",
        "o",
        "wi",
        "lm_head",
    }
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, device=device)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert_same(
        *(
            m(tiny_models.text(), decoder_input_ids=tiny_models.text()).logits
            for m in (loaded, model)
        )
    )


@pytest.mark.parametrize("trainable", [False, True])
def test_a_model_that_transformers_loaded_in_fp8_converts(device, tmp_path, trainable):
    saved = convert(tiny_model("mixtral"))
    saved.save_pretrained(tmp_path)
    with tiny_models.transformers_as_on_a_gpu():
        model = load_without_octile(tmp_path)
    assert type(model.model.layers[0].self_attn.q_proj).__name__ == "FP8Linear"
    convert(convert(model, trainable=trainable)).save_pretrained(tmp_path / "again")
    assert layers_of(model).keys() == layers_of(saved).keys()
    assert_same(logits(model), logits(saved))
    files = (folder / "model.safetensors" for folder in (tmp_path / "again", tmp_path))
    assert_same_bits(*map(safetensors.load_file, files))


def device_map(device):
    """The first layer is offloaded where there is a GPU to offload from, and the second to disk."""
    parts = "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"
    main = 0 if device == "cuda" else "cpu"
    return dict.fromkeys(parts, main) | {"model.layers.0": "cpu", "model.layers.1": "disk"}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_loading_offloads(device, tmp_path, family):
    saved = convert(tiny_model(family))
    saved.save_pretrained(tmp_path)
    model = load(tmp_path, device_map=device_map(device), offload_folder=tmp_path / "offload")
    assert_same(logits(model), logits(saved))
    assert model.model.layers[1].self_attn.q_proj.weight.is_meta
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
        model.save_pretrained(tmp_path / "again")
    assert_same_bits(load(tmp_path / "again", device=device).state_dict(), saved.state_dict())


@pytest.mark.parametrize("trainable", [False, True])
def test_layers_with_accelerate_s_hooks_multiply_in_fp8(device, tmp_path, trainable):
    original = tiny_model("mixtral")
    original.save_pretrained(tmp_path)
    with torch.device("cpu"):
        model = type(original).from_pretrained(
            tmp_path, device_map=device_map(device), offload_folder=tmp_path / "offload",
            attn_implementation="eager", use_kernels=False,
        )  # fmt: skip
    assert_same(*(logits(convert(each, trainable=trainable)) for each in (model, original)))


@pytest.mark.parametrize("to_disk", [False, True])
def test_a_converted_model_can_be_offloaded(device, tmp_path, to_disk):
    model = convert(tiny_model("mixtral"))
    expected = logits(model)
    if to_disk:
        accelerate.disk_offload(model, tmp_path, torch.device(device), offload_buffers=True)
    else:
        accelerate.cpu_offload(model, torch.device(device))
    assert_same(logits(model), expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_same(logits(model), expected)


def test_trainer_needs_adapters_or_master_weights(tmp_path):
    peft = pytest.importorskip("peft")
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], max_steps=1, save_strategy="no"
    )
    model = convert(tiny_model("llama"))
    with pytest.raises(ValueError, match="attach trainable adapters"):
        transformers.Trainer(model, arguments)

    rows = [dict.fromkeys(("input_ids", "labels"), tiny_models.text()[0])] * 2
    adapted = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(target_modules="all-linear")
    )
    partly = convert(copy.deepcopy(model), lambda name, layer: "mlp" in name, trainable=True)
    for trained in (adapted, partly, convert(model, trainable=True)):
        before = logits(trained.eval())
        transformers.Trainer(trained, arguments, train_dataset=rows).train()
        assert not torch.equal(logits(trained.eval()), before)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_savers_that_look_for_tied_weights_keep_every_expert(device, tmp_path, family):
    from accelerate.utils import save
    from safetensors.torch import load_file, save_model

    model = convert(tiny_model(family))
    state = model.state_dict()
    save_model(model, tmp_path / "first")
    save(model.state_dict(), tmp_path / "second", safe_serialization=True)
    torch.save(state, tmp_path / "third")
    for name in ("first", "second"):
        assert_same_bits(load_file(tmp_path / name, device=str(model.device)), state)
    assert_same_bits(torch.load(tmp_path / "third"), state)


def test_an_earlier_state_dict_of_transposed_weights_stays_whole(device):
    model = convert(tiny_model("gpt2", num_hidden_layers=1, hidden_size=128))
    layer = model.transformer.h[0].attn.c_proj
    state, values = layer.state_dict(), layer.weight.clone()
    layer.weight.mul_(3)
    layer.load_state_dict(state)
    assert_same(layer.weight, values)


def test_a_plain_model_from_a_converted_one_s_config_is_saved_as_plain(device, tmp_path):
    model = convert(tiny_model("llama", num_hidden_layers=1))
    type(model)(model.config).save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
