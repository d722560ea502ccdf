"""PEFT's adapters on converted models, in either order."""

import copy

import pytest
import torch

from octile import convert, nn
from support import assert_near, assert_same, assert_same_bits

peft = pytest.importorskip("peft")

from tiny_models import logits, text, tiny_model  # noqa: E402

either_order = pytest.mark.parametrize("converts_first", [False, True])
ON_EXPERTS = {
    "target_modules": [],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


def adapted_pair(family, config, converts_first, thawed=False):
    """The same adapters on FP8 weights, and on plain weights that have those values."""
    frozen = convert(copy.deepcopy(plain := tiny_model(family, num_hidden_layers=1)))
    if thawed:
        convert(frozen, trainable=True)
    with torch.no_grad():
        for name, weight in frozen.named_parameters():
            plain.get_parameter(name).copy_(weight)
    pair = []
    for model in (frozen if converts_first else copy.deepcopy(plain), plain):
        torch.manual_seed(1)
        pair.append(peft.get_peft_model(model, copy.deepcopy(config)).eval())
    return pair if converts_first else (convert(pair[0]), pair[1])


def trained_names(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


def loss(model):
    return model(input_ids=text(), labels=text()).loss


def gain_from_training(model, learning_rate):
    optimizer = torch.optim.Adam(map(model.get_parameter, trained_names(model)), learning_rate)
    before = loss(model).item()
    for _ in range(4):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return before - loss(model).item()


@either_order
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3_moe", ON_EXPERTS),
    ],
    ids=["all-linear", "Conv1D", "experts"],
)
def test_lora_trains_and_merges(device, family, targets, converts_first):
    model, plain = adapted_pair(family, peft.LoraConfig(**targets), converts_first)
    assert trained_names(model) == trained_names(plain)
    before = loss(model).item()
    # Steps this small change a weight by much less than e4m3 can show.
    gain = gain_from_training(model, 1e-3)
    assert gain == pytest.approx(gain_from_training(plain, 1e-3), rel=0.2)

    merged = model.merge_and_unload()
    assert sum(isinstance(weight, nn.Fp8Weight) for weight in merged.parameters()) >= 4
    assert before - loss(merged).item() == pytest.approx(gain, rel=0.3)


@pytest.mark.parametrize("route", ["thawed", "cast", "copied"])
@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", {"target_modules": "all-linear"}), ("qwen3_moe", ON_EXPERTS)],
    ids=["all-linear", "experts"],
)
def test_lora_trains_and_merges_on_master_weights_from_fp8(device, family, targets, route):
    config = peft.LoraConfig(**targets)
    model, plain = adapted_pair(family, config, True, thawed=True)
    if route == "cast":
        model, plain = (each.bfloat16().float() for each in (model, plain))
    elif route == "copied":  # only their values tell where they came from
        model = convert(copy.deepcopy(plain), trainable=True)
    before = loss(model).item()
    gain = gain_from_training(model, 1e-3)
    assert gain == pytest.approx(gain_from_training(plain, 1e-3), rel=0.2)

    parameters, unmerged = list(model.parameters()), copy.deepcopy(model.state_dict())
    model.merge_adapter()
    assert before - loss(model).item() == pytest.approx(gain, rel=0.3)
    model.unmerge_adapter()
    assert_same_bits(model.state_dict(), unmerged)
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    frozen = convert(model.merge_and_unload())
    assert before - loss(frozen).item() == pytest.approx(gain, rel=0.3)


def test_a_master_weight_that_never_was_in_fp8_merges_unrounded(device):
    plain = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig())
    gain_from_training(plain, 1e-3)
    model = convert(copy.deepcopy(plain), trainable=True)
    assert_same_bits(*(each.merge_and_unload().state_dict() for each in (model, plain)))


def test_master_weights_that_are_made_under_adapters_get_no_gradient(device):
    model, plain = adapted_pair("llama", peft.LoraConfig(), converts_first=True)
    convert(model, trainable=True)
    assert model.get_decoder().layers[0].mlp.up_proj.trainable
    assert trained_names(model) == trained_names(plain)
    merged = convert(convert(model.merge_and_unload()), trainable=True)
    assert merged.get_decoder().layers[0].mlp.up_proj.weight.requires_grad


ADAPTERS = {
    "dora": lambda targets: peft.LoraConfig(
        use_dora=True, init_lora_weights=False, lora_alpha=2, **targets
    ),
    "pissa": lambda targets: peft.LoraConfig(init_lora_weights="pissa", **targets),
    "ia3": lambda targets: peft.IA3Config(
        feedforward_modules=[], init_ia3_weights=False, **targets
    ),
    "hra": lambda targets: peft.HRAConfig(init_weights=False, **targets),
}


@either_order
@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_that_read_the_base_weight(device, kind, converts_first):
    config = ADAPTERS[kind]({"target_modules": ["v_proj", "up_proj"]})
    model, plain = adapted_pair("llama", config, converts_first)
    expected = logits(plain)
    assert_near(logits(model), expected, 0.08)
    assert_near(logits(model.merge_and_unload(safe_merge=True)), expected, 0.08)


def test_adapters_are_saved_apart_and_load_onto_a_checkpoint(device, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    base = convert(tiny_model("llama"))
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    loaded = nn.from_pretrained(tmp_path / "base", device=device, attn_implementation="eager")
    assert_same(
        logits(peft.PeftModel.from_pretrained(copy.deepcopy(loaded), tmp_path / "adapter")),
        logits(model),
    )
    with torch.device("cpu"):
        loaded.load_adapter(tmp_path / "adapter")
    assert_same(logits(loaded), logits(model))


@either_order
@pytest.mark.parametrize(
    ("family", "targets"), [("llama", {}), ("llama", {"use_dora": True}), ("qwen3_moe", ON_EXPERTS)]
)
def test_unmerging_gives_the_base_weights_their_bits_back(device, family, targets, converts_first):
    config = peft.LoraConfig(init_lora_weights=False, **targets)
    model, _ = adapted_pair(family, config, converts_first)
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        model.merge_adapter()
        model.unmerge_adapter()
    assert_same_bits(model.state_dict(), before)


def test_unmerging_keeps_a_change_that_was_made_since_the_merge(device):
    model, _ = adapted_pair("llama", peft.LoraConfig(), converts_first=True)
    weight = model.get_decoder().layers[0].self_attn.q_proj.weight
    model.merge_adapter()
    values = weight.mul_(2).clone()
    model.unmerge_adapter()
    assert_same(weight, values)


@either_order
@pytest.mark.filterwarnings("error:convert")
@pytest.mark.parametrize(("family", "saved"), [("llama", "mlp"), ("qwen3_moe", "experts")])
def test_modules_to_save_train_and_reload(device, tmp_path, family, saved, converts_first):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=[saved])
    model, plain = adapted_pair(family, config, converts_first)
    fresh = copy.deepcopy(model)
    assert trained_names(model) == trained_names(plain)
    assert gain_from_training(model, 1e-3) == pytest.approx(
        gain_from_training(plain, 1e-3), rel=0.2
    )
    model.save_pretrained(tmp_path)
    fresh.load_adapter(tmp_path, "default")
    assert_same(logits(fresh), logits(model))
    with pytest.raises(ValueError, match="load_adapter"):
        nn.from_pretrained(tmp_path)


@pytest.mark.parametrize("thawed", [False, True])
def test_adapters_on_experts_compile(device, thawed):
    torch.compiler.reset()
    config = peft.LoraConfig(init_lora_weights=False, **ON_EXPERTS)
    model, _ = adapted_pair("qwen3_moe", config, converts_first=True, thawed=thawed)
    expected = logits(model)
    assert_same(logits(torch.compile(model, backend="aot_eager")), expected)
    assert_same(logits(model), expected)
