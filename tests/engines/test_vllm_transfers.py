"""Weights that vLLM saves, shares, reloads or moves, with the plugin at either end."""

import contextlib
from unittest import mock

import pytest
import torch

import checkpoints
from checkpoints import EXPERT_ERROR, ROUNDING_ERROR, Experts, matrix, same_bits, tokens
from test_vllm_experts import fill, inputs, make_layer, selected
from test_vllm_linear import is_octiles
from test_vllm_linear import load as load_linear
from vllm_support import Loaded, as_rank, captured, configure

# isort: split
from vllm.config import ModelShareConfig, WeightTransferConfig, set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.model_loader import (
    ShardedStateLoader,
    TensorizerLoader,
    get_model_loader,
    reload,
)
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.utils import sparse_patch_load_scope

from octile import Gate
from octile.integrations import _device
from stand_in_gpu import DEVICE
from support import assert_near

WHOLE, REGROUPED, PADDED = (256, 2), (384, 2), (384, 4)  # the experts' width, and the ranks
EACH_END = pytest.mark.parametrize("has_plugin", [True, False], ids=["plugin", "stock"])


def plugin(is_on):
    """It cannot be taken out of a process, but it leaves every layer to vLLM if it has no GPU."""
    return contextlib.nullcontext() if is_on else mock.patch.object(_device, "_gpus", list)


@contextlib.contextmanager
def inside(layer, rank, ranks):
    with as_rank(rank, ranks), set_current_vllm_config(layer.config), torch.device(DEVICE):
        yield


def load(experts, rank, ranks, config=None, **options):
    config = config or configure()

    def build():
        layer = make_layer(experts, config, **options)
        reload.record_metadata_for_reloading(layer)
        return fill(layer, experts)

    with set_current_vllm_config(config):
        return Loaded(build, config, rank, ranks)


def save(layer, folder, rank, ranks):
    with inside(layer, rank, ranks):
        ShardedStateLoader.save_model(layer.module, str(folder))


def load_saved(build, folder, rank, ranks):
    config = configure(load_format="sharded_state")
    config.model_config.model = str(folder)
    loader = get_model_loader(config.load_config)
    return Loaded(
        lambda: build(config), config, rank, ranks,
        fill=lambda module: loader.load_weights(module, config.model_config),
    )  # fmt: skip


def state_of(layer):
    return {name: tensor.clone() for name, tensor in layer.module.state_dict().items()}


def assert_same_state(layer, expected):
    actual = state_of(layer)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        assert same_bits(actual[name], tensor), name


def is_served(layer):
    return "Octile" in layer.module.routed_experts.quant_method.experts_cls.__name__


@pytest.mark.parametrize("saves_with_plugin", [True, False], ids=["from_plugin", "from_stock"])
@EACH_END
@pytest.mark.parametrize("kind", [linear.ColumnParallelLinear, linear.RowParallelLinear])
def test_saved_linear_layers(tmp_path, kind, has_plugin, saves_with_plugin):
    weight, x, results = matrix(512, 256), tokens(5, 256), []
    by_rows = kind is linear.RowParallelLinear

    def build(config):
        return kind(256, 512, bias=False, quant_config=config.quant_config, return_bias=False)

    for rank in (0, 1):
        with plugin(saves_with_plugin):
            save(load_linear(weight, kind=kind, place=(rank, 2)), tmp_path, rank, 2)
        with plugin(has_plugin):
            layer = load_saved(build, tmp_path, rank, 2)
            assert_same_state(layer, state_of(load_linear(weight, kind=kind, place=(rank, 2))))
        assert is_octiles(layer) == has_plugin
        if has_plugin:
            results.append(layer(x.chunk(2, 1)[rank] if by_rows else x).double())
    if has_plugin:
        y = sum(results) if by_rows else torch.cat(results, 1)
        assert_near(y, checkpoints.linear(x, weight), ROUNDING_ERROR)


@pytest.mark.parametrize("saves_with_plugin", [True, False], ids=["from_plugin", "from_stock"])
@EACH_END
@pytest.mark.parametrize(
    ("width", "ranks", "is_gated"),
    [(*WHOLE, True), (*REGROUPED, True), (*REGROUPED, False), (128, 2, True)],
)
def test_saved_experts(tmp_path, width, ranks, is_gated, has_plugin, saves_with_plugin):
    """vLLM's own kernel needs a GPU, so it is held to the bits that the checkpoint gives it."""
    gate = Gate() if is_gated else Gate(activation="relu2")
    options = {} if is_gated else {"activation": "relu2_no_mul", "ckpt_names": ("a", "b", None)}
    experts = Experts(width, count=4, gate=gate, has_bias=True)
    (x, logits), total = inputs(experts), 0
    for rank in range(ranks):
        with plugin(saves_with_plugin):
            save(load(experts, rank, ranks, **options), tmp_path, rank, ranks)
        with plugin(has_plugin):
            layer = load_saved(lambda c: make_layer(experts, c, **options), tmp_path, rank, ranks)
            assert_same_state(layer, state_of(load(experts, rank, ranks, **options)))
        assert is_served(layer) == has_plugin
        if has_plugin:
            total += layer(x.clone(), logits).double()
    if has_plugin:
        assert_near(total, experts(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize("fails", [False, True])
def test_saving_leaves_the_server_as_it_was(tmp_path, fails):
    layer = load(Experts(REGROUPED[0], count=4, has_bias=True), 1, 2)
    before, addresses = state_of(layer), [each.data_ptr() for each in layer.module.parameters()]
    with pytest.raises(Exception, match="No such file") if fails else contextlib.nullcontext():
        save(layer, tmp_path / "missing" if fails else tmp_path, 1, 2)
    assert_same_state(layer, before)
    assert [each.data_ptr() for each in layer.module.parameters()] == addresses


def test_tensorizer_gets_vllms_layout(monkeypatch):
    """It is an optional package, so this stops where vLLM would call it."""
    experts, written = Experts(REGROUPED[0], count=4), {}
    with plugin(False):
        stock = load(experts, 1, 2)
    layer = load(experts, 1, 2)
    monkeypatch.setattr(
        "vllm.model_executor.model_loader.tensorizer_loader.serialize_vllm_model",
        lambda **unused: written.update(state_of(layer)),
    )
    TensorizerLoader.save_model(layer.module, tensorizer_config=None, model_config=None)
    assert_same_state(stock, written)


def test_padded_experts_are_not_saved(tmp_path):
    layer = load(Experts(PADDED[0], count=4), 1, 4)
    with pytest.raises(RuntimeError, match=r"Octile has padded .*OCTILE_PLUGINS=0"):
        save(layer, tmp_path, 1, 4)
    assert not list(tmp_path.iterdir())


def test_saved_experts_are_not_padded(tmp_path):
    experts = Experts(PADDED[0], count=4)
    with plugin(False):
        save(stock := load(experts, 0, 4), tmp_path, 0, 4)
    layer = load_saved(lambda config: make_layer(experts, config), tmp_path, 0, 4)
    assert "vLLM keeps expert layers (--load-format is sharded_state)" in layer.log[0]
    assert_same_state(layer, state_of(stock))


@EACH_END
@pytest.mark.parametrize(("width", "block"), [(192, 64), (352, 32)])
def test_saved_experts_whose_last_block_is_short(tmp_path, width, block, has_plugin):
    experts = Experts(width, count=4)
    save(load(experts, 0, 1), tmp_path, 0, 1)
    with plugin(has_plugin):
        layer = load_saved(lambda config: make_layer(experts, config), tmp_path, 0, 1)
    routed = layer.module.routed_experts
    assert routed.quant_method.moe_block_shape == [block, block]
    data = *routed.w13_weight.chunk(2, 1), routed.w2_weight
    scales = *routed.w13_weight_scale_inv.chunk(2, 1), routed.w2_weight_scale_inv

    def values(data, scales, block):
        spread = scales.repeat_interleave(block, 1).repeat_interleave(block, 2)
        return data.float() * spread[:, : data.shape[1], : data.shape[2]]

    for *loaded, expected in zip(data, scales, experts.weights.values(), strict=True):
        assert torch.equal(values(*loaded, block), values(*expected, 128))


def test_saved_experts_that_only_octile_can_serve(tmp_path):
    experts = Experts(144, count=4)
    x, logits = inputs(experts)
    save(load(experts, 0, 1), tmp_path, 0, 1)
    layer = load_saved(lambda config: make_layer(experts, config), tmp_path, 0, 1)
    assert_near(layer(x.clone(), logits), experts(x, logits), EXPERT_ERROR)
    with plugin(False), pytest.raises(ValueError, match="144 is not divisible"):
        load_saved(lambda config: make_layer(experts, config), tmp_path, 0, 1)


@pytest.mark.parametrize("way", ["ipc_cache", "model_share", "modelexpress", "export"])
def test_weights_shared_between_processes_stay_with_vllm(way):
    config = configure()
    if way == "export":
        config.model_share_config = mock.Mock(ModelShareConfig, export=True)
    else:
        config.load_config.load_format = way
    reason = "its weights are shared" if way == "export" else f"--load-format is {way}"
    with mock.patch("vllm.v1.worker.gpu_worker.ModelShareEngine"):
        assert not is_octiles(load_linear(matrix(128, 128), config=config))
        for width, ranks in (WHOLE, REGROUPED, PADDED):
            routed, [line] = selected(config, Experts(width), (0, ranks))
            assert routed.quant_method.experts_cls.__name__ == "TritonExperts"
            assert not routed.moe_config.tp_shard_with_padding
            assert reason in line


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(("width", "ranks"), [WHOLE, REGROUPED, PADDED, (1408, 4), (352, 1)])
def test_a_reload_after_the_weights_were_discarded(monkeypatch, width, ranks, mode):
    """As after a sleep of level 2."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    old, new = (Experts(width, count=4) for _ in range(2))
    (x, logits), total = inputs(old), 0
    for rank in range(ranks):
        layer = load(old, rank, ranks)
        replay = captured(lambda layer=layer: layer(x.clone(), logits))
        addresses = [each.data_ptr() for each in layer.module.parameters()]
        for parameter in layer.module.parameters():
            parameter.untyped_storage().fill_(0xFF)
        with inside(layer, rank, ranks):
            reload.start_reload(layer.module)
            fill(layer.module, new)
            reload.finish_reload(layer.module, layer.config.model_config, torch.device(DEVICE))
        assert [each.data_ptr() for each in layer.module.parameters()] == addresses
        total += replay().double()
    assert_near(total, new(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize("starts", [1, 2])
def test_a_direct_reload_keeps_what_it_does_not_replace(monkeypatch, starts):
    """As with `--sleep-preserve-parameter-names`. An update that failed is started again."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    layer = load(Experts(REGROUPED[0], count=4, has_bias=True), 1, 2)
    before = state_of(layer)
    with inside(layer, 1, 2):
        for _ in range(starts):
            reload.start_reload(layer.module)
        reload.finish_reload(layer.module, layer.config.model_config, torch.device(DEVICE))
    assert_same_state(layer, before)


@pytest.mark.parametrize(("width", "ranks"), [WHOLE, PADDED, (352, 1)])
def test_weights_written_outside_a_reload(width, ranks):
    old, new = (Experts(width, count=4) for _ in range(2))
    (x, logits), total = inputs(old), 0
    for rank in range(ranks):
        fill((layer := load(old, rank, ranks)).module, new)
        total += layer(x.clone(), logits).double()
    assert_near(total, new(x, logits), EXPERT_ERROR)


@pytest.mark.parametrize(
    ("width", "ranks", "scope"),
    [(*REGROUPED, contextlib.nullcontext), (*PADDED, sparse_patch_load_scope)],
)
def test_writes_that_would_spoil_the_experts_are_refused(width, ranks, scope):
    layer = load(Experts(width, count=4), 1, ranks)
    before = state_of(layer)
    with scope(), pytest.raises(RuntimeError, match=r"Octile has .* written in place"):
        fill(layer.module, Experts(width, count=4))
    assert_same_state(layer, before)


@pytest.mark.parametrize(("width", "ranks"), [WHOLE, REGROUPED, PADDED])
def test_a_reload_in_the_layout_of_vllms_kernel(width, ranks):
    old, new = (Experts(width, count=4) for _ in range(2))
    with plugin(False):
        source = load(new, 1, ranks)
    layer, weights = load(old, 1, ranks), source.module.named_parameters()
    is_refused = (width, ranks) != WHOLE
    expected = state_of(layer if is_refused else source)
    refusal = pytest.raises(RuntimeError, match=r"Octile has .*is_checkpoint_format=False")
    with inside(layer, 1, ranks), refusal if is_refused else contextlib.nullcontext():
        reload_weights_from_iterator(layer.config, layer.module, weights, False)
    assert_same_state(layer, expected)


@pytest.mark.parametrize(("width", "ranks"), [WHOLE, REGROUPED, PADDED])
def test_experts_that_get_sparse_patches_are_not_rearranged(width, ranks):
    config = configure()
    config.weight_transfer_config = WeightTransferConfig(backend="sparse_nccl")
    with mock.patch("vllm.v1.worker.gpu_worker.WeightTransferEngineFactory"):
        layer = load(Experts(width), 0, ranks, config)
    assert is_served(layer) == ((width, ranks) == WHOLE)
    assert not layer.module.routed_experts.moe_config.tp_shard_with_padding


@pytest.mark.parametrize("width", [256, 352])
def test_experts_that_the_load_balancer_moves(width):
    experts, config = Experts(width, has_bias=True), configure(enable_expert_parallel=True)
    layers = [load(experts, rank, 2, config) for rank in (0, 1)]
    held = [layer.module.routed_experts.get_expert_weights() for layer in layers]
    for first, second in zip(*held, strict=True):
        moved = first.clone()
        first.data.copy_(second)
        second.data.copy_(moved)
    (x, logits), total = inputs(experts), 0
    logits = logits.float() + torch.rand(logits.shape).to(DEVICE) / 1024  # no ties
    for layer in layers:
        config.compilation_config.static_forward_context["layers.0.experts"] = layer.module
        total += layer(x.clone(), logits.roll(experts.count // 2, 1)).double()
    assert_near(total, experts(x, logits), EXPERT_ERROR)
