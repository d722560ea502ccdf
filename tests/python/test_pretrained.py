"""Block-FP8 checkpoints in the Hugging Face layout."""

import json
from pathlib import Path

import pytest
import torch

import oracle
from octile import convert, nn
from support import assert_near, assert_same, assert_same_bits

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

# Saved by the first release, with the logits that it gave. Never regenerate it.
SAMPLE = Path(__file__).parent / "data" / "converted_llama"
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


def write_checkpoint(folder, scales_dtype=torch.float32, edit=None, **stated):
    """Quantizes all projections but o_proj without Octile, and puts scales in their own shard."""
    model = small_llama(tied=False)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if "_proj" in name and "o_proj" not in name]:
        data, scales = oracle.quantize(tensors[name], 128, power_of_two=True)
        tensors[name].copy_(oracle.values((data, scales)))
        tensors[name], tensors[f"{name}_scale_inv"] = data, scales.to(scales_dtype)
    if edit:
        edit(tensors)
    shards = {name: f"{'scales' if 'scale' in name else 'rest'}.safetensors" for name in tensors}
    for file in set(shards.values()):
        shard = {name: tensors[name].contiguous() for name in tensors if shards[name] == file}
        safetensors.save_file(shard, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    model.config.quantization_config = FORMAT | stated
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


def test_the_stored_sample_still_opens(device):
    model = nn.from_pretrained(SAMPLE, device=device)
    stored = safetensors.load_file(SAMPLE / "model.safetensors", device)
    assert_same_bits({name: model.state_dict()[name] for name in stored}, stored)
    expected = safetensors.load_file(SAMPLE / "logits.safetensors", device)["logits"]
    assert_near(logits(model), expected, 0.03)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_block_size": [64, 64]}, r"weight_block_size = \[64, 64\]"),
        ({"quant_method": "awq"}, "quant_method = 'awq'"),
        ({"activation_scheme": "static"}, "activation_scheme = 'static'"),
        ({"edit": lambda tensors: tensors.pop(f"{UP}.weight_scale_inv")}, "no weight_scale_inv"),
        ({"edit": lambda tensors: tensors.pop("model.norm.weight")}, "Missing key"),
        (
            {"edit": lambda tensors: tensors.update({"expert.weight_scale_inv": torch.ones(1)})},
            "expert, which is not a",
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
