"""Block-FP8 checkpoints in the Hugging Face layout."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
from octile import convert, nn
from support import assert_near, assert_same, assert_same_bits

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

# Saved by earlier releases, with the logits that they gave. Never regenerate them. Every token
# chooses all of its experts, so that no rounding can change the routing.
SAMPLES = {
    "converted_llama": 0.03,
    "converted_qwen3_moe": 0.05,
    "converted_mixtral": 0.05,  # with experts in BF16 that its config does not list
    "converted_layers_only": 0.05,  # with no quantization_config, and a router in FP8
}
FORMAT = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def small_llama(tied=True):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=160, intermediate_size=264, num_hidden_layers=1,
        num_attention_heads=5, num_key_value_heads=1, tie_word_embeddings=tied,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def logits(model):
    return model(torch.arange(16)[None]).logits.float()


def write_checkpoint(folder, scales_dtype=torch.float32, edit=None, power_of_two=True, **stated):
    """Quantizes all projections but o_proj without Octile, and puts scales in their own shard."""
    model = small_llama(tied=False)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if "_proj" in name and "o_proj" not in name]:
        data, scales = oracle.quantize(tensors[name], 128, power_of_two=power_of_two)
        tensors[name].copy_(oracle.values((data, scales)))
        tensors[name], tensors[f"{name}_scale_inv"] = data, scales.to(scales_dtype)
    if edit:
        edit(tensors)
    shards = {name: f"{'scales' if 'scale' in name else 'rest'}.safetensors" for name in tensors}
    for file in set(shards.values()):
        shard = {name: tensors[name].contiguous() for name in tensors if shards[name] == file}
        safetensors.save_file(shard, folder / file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": shards})
    )
    model.config.quantization_config = stated if "config_groups" in stated else FORMAT | stated
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(folder)
    return model, tensors


@pytest.mark.parametrize("scales_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_a_checkpoint_loads_as_it_is(device, tmp_path, scales_dtype):
    dequantized, tensors = write_checkpoint(tmp_path, scales_dtype)
    model = nn.from_pretrained(tmp_path, device=device)
    assert_same_bits(model.state_dict(), tensors)
    assert_near(logits(model), logits(dequantized), 0.08)


def test_a_checkpoint_loads_for_training(device, tmp_path):
    dequantized, _ = write_checkpoint(tmp_path)
    model = nn.from_pretrained(tmp_path, device=device, dtype=torch.float32, trainable=True)
    assert not hasattr(model.config, "quantization_config")
    assert isinstance(model.model.layers[0].mlp.up_proj, nn.Linear)
    assert_same_bits(model.state_dict(), dequantized.float().state_dict())
    tokens = torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("include_head", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_converted_model_saves_and_loads_with_the_same_bits(device, tmp_path, tied, include_head):
    model = convert(small_llama(tied), include_head=include_head)
    model.save_pretrained(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert stated.items() >= FORMAT.items()
    assert stated["modules_to_not_convert"] == ([] if include_head else ["lm_head"])

    loaded = nn.from_pretrained(tmp_path, device=device)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert_same(logits(loaded), logits(model))
    is_tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert is_tied == (tied and not include_head)


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_stored_samples_still_open(device, tmp_path, sample):
    folder = Path(__file__).parent / "data" / sample
    model = nn.from_pretrained(folder, device=device)
    expected = safetensors.load_file(folder / "logits.safetensors", device)["logits"]
    assert_near(logits(model), expected, SAMPLES[sample])
    model.save_pretrained(tmp_path)
    saved, stored = saved_tensors(tmp_path), safetensors.load_file(folder / "model.safetensors")
    assert_same_bits(saved, stored)


def saved_tensors(folder):
    files = (safetensors.load_file(file) for file in folder.glob("*.safetensors"))
    return {key: tensor for file in files for key, tensor in file.items()}


def stated_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    ("scales_dtype", "scale_fmt"),
    [
        (torch.float32, "float"),
        (torch.bfloat16, "float"),
        (torch.float32, "ue8m0"),
        (torch.uint8, "ue8m0"),
    ],
)
def test_loading_and_saving_changes_no_bit(device, tmp_path, trainable, scales_dtype, scale_fmt):
    def as_bytes(tensors):
        scales = {key: value for key, value in tensors.items() if "scale" in key}
        tensors |= {key: value.view(torch.uint8) for key, value in scales.items()}

    stored = (
        (torch.float8_e8m0fnu, as_bytes) if scales_dtype == torch.uint8 else (scales_dtype, None)
    )
    write_checkpoint(tmp_path, *stored, scale_fmt == "ue8m0", scale_fmt=scale_fmt)
    model = nn.from_pretrained(tmp_path, device=device, trainable=trainable)
    (convert(model) if trainable else model).save_pretrained(tmp_path / "again")
    assert_same_bits(saved_tensors(tmp_path / "again"), saved_tensors(tmp_path))
    assert stated_in(tmp_path / "again")["scale_fmt"] == scale_fmt


@pytest.mark.parametrize("trainable", [False, True])
def test_ue8m0_makes_every_scale_a_power_of_two(device, tmp_path, trainable):
    dequantized, _ = write_checkpoint(tmp_path, scale_fmt="ue8m0")
    model = nn.from_pretrained(tmp_path, device=device, dtype=torch.float32, trainable=trainable)
    layer, x = model.get_submodule(UP), torch.randn(5, 160)
    rows = oracle.values(oracle.quantize(x, power_of_two=True))
    assert_near(layer(x), rows @ dequantized.get_submodule(UP).weight.double().T, 1e-3)

    with torch.no_grad():
        layer.weight.mul_(1.3)
    convert(model).save_pretrained(tmp_path / "again")
    scales = [value for key, value in saved_tensors(tmp_path / "again").items() if "scale" in key]
    assert len(scales) == (6 if trainable else 7)
    assert all((value.frexp().mantissa == 0.5).all() for value in scales)
    assert stated_in(tmp_path / "again")["scale_fmt"].startswith("ue8m0")


def compressed_tensors(**weights):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": scheme | {"strategy": "block", "block_structure": [128, 128], **weights},
        "input_activations": scheme | {"strategy": "group", "group_size": 128, "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"FP8_BLOCK": group},
        "kv_cache_scheme": None,
    }


def test_compressed_tensors_fp8_block_loads(device, tmp_path):
    def rename(tensors):
        for key in [key for key in tensors if "scale" in key]:
            tensors[key.removesuffix("_inv")] = tensors.pop(key)

    dequantized, _ = write_checkpoint(tmp_path, torch.bfloat16, rename, **compressed_tensors())
    model = nn.from_pretrained(tmp_path, device=device)
    assert not model.get_submodule(UP).trainable
    for name, weight in dequantized.named_parameters():
        assert_same(model.get_parameter(name), weight)


def test_it_takes_another_class_and_transformers_options(device, tmp_path):
    (tmp_path / "v2").mkdir()
    _, tensors = write_checkpoint(tmp_path / "v2")
    model = nn.from_pretrained(
        tmp_path, device=device, model_class=transformers.AutoModelForSequenceClassification,
        subfolder="v2", revision="main", attn_implementation="eager", num_labels=3,
    )  # fmt: skip
    assert model.config._attn_implementation == "eager"
    assert logits(model).shape == (1, 3)
    assert_same(model.get_submodule(UP).weight.e4m3, tensors[f"{UP}.weight"])


def test_loading_makes_no_plain_copy_of_an_fp8_weight(tmp_path):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.itemsize > 1 and not result.is_meta:
                self.elements = max(self.elements, result.numel())
            return result

    write_checkpoint(tmp_path)
    with Largest() as largest:
        model = nn.from_pretrained(tmp_path)
    assert largest.elements == 160 * 160 < model.get_submodule(UP).weight.numel()  # o_proj


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_block_size": [64, 64]}, r"weight_block_size = \[64, 64\]"),
        ({"quant_method": "awq"}, "quant_method = 'awq'"),
        ({"activation_scheme": "static"}, "activation_scheme = 'static'"),
        ({"edit": lambda tensors: tensors.pop(f"{UP}.weight_scale_inv")}, "no weight_scale_inv"),
        ({"edit": lambda tensors: tensors.pop("model.norm.weight")}, "lacks model.norm.weight"),
        ({"edit": lambda tensors: tensors.pop(f"{UP}.weight")}, "lacks .*up_proj.weight"),
        (compressed_tensors(strategy="channel"), "strategy = 'channel'"),
        (compressed_tensors() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (
            {"edit": lambda tensors: tensors.update({f"{UP}.weight_scale_inv": torch.ones(3, 1)})},
            "up_proj|mismatched",
        ),
    ],
)
def test_bad_checkpoints_are_refused(tmp_path, options, message):
    write_checkpoint(tmp_path, **options)
    with pytest.raises((ValueError, RuntimeError), match=message):
        nn.from_pretrained(tmp_path)


def test_an_unquantized_checkpoint_points_to_convert(tmp_path):
    small_llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"octile\.convert"):
        nn.from_pretrained(tmp_path)
