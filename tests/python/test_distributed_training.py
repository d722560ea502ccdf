"""FP8 gathering, recipes and the accumulation scope, in two CPU processes."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import octile
from octile import convert, nn
from octile.nn._training.scope import scope
from ranks import RANKS, Checks, assert_passed, mesh
from support import assert_near, assert_same, int32
from training_support import assert_all_same

pytestmark = pytest.mark.slow

CHECKS = Checks()
check = CHECKS.add


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return CHECKS.run(tmp_path_factory.mktemp("ranks"))


class Model(torch.nn.Module):
    """Two ranks cut `cut` inside a block. The second pads `grouped` and the experts."""

    def __init__(self, recipe=None):
        from transformers.pytorch_utils import Conv1D

        super().__init__()
        self.cut, self.wide = nn.Linear(40, 300), nn.Linear(300, 512)
        self.even, self.transposed = nn.Linear(512, 256), Conv1D(136, 256)
        self.grouped, self.experts = nn.GroupedLinear(3, 136, 24, True), nn.Experts(3, 24, 200)
        self.call_even = lambda layer, x: layer(x)
        convert(self, trainable=True, recipe=recipe)

    def forward(self, x):
        x = self.transposed(self.call_even(self.even, self.wide(self.cut(x))))
        rows = self.grouped(x, int32([0, 9, 30] if dist.get_rank() else [20, 30, 30]))
        ids = torch.arange(2 * len(x)).view(-1, 2) % 2
        return rows + self.experts(rows, ids, torch.ones(ids.shape))


IN_FP8 = [
    *(f"{name}.weight" for name in ("wide", "even", "transposed", "grouped")),
    "experts.gate_up_proj",
    "experts.down_proj",
]


def sharded(model, **options):
    options.setdefault("mesh", mesh())
    for part in (model.even, model.experts):
        fully_shard(part, **options)
    return fully_shard(model, **options)


def twins(model, expected=IN_FP8, **options):
    """One that gathers in FP8, and one that does not."""
    pair = [sharded(copy.deepcopy(model), **options) for _ in range(2)]
    assert nn.gather_in_fp8(pair[0]) == expected
    return pair


def history(model, around=contextlib.nullcontext, **optimizer_options):
    """Everything that two steps of two micro-batches give."""
    generator, seen = torch.Generator().manual_seed(dist.get_rank()), []
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, **optimizer_options)
    for _ in range(2):
        with around():
            for is_last in (False, True):
                getattr(model, "set_requires_gradient_sync", bool)(is_last)
                y = model(torch.randn(30, 40, generator=generator))
                y.square().mean().backward()
                seen.append(y.detach())
        seen += [weight.grad.clone() for weight in trained]
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        seen.append(model(torch.randn(30, 40, generator=generator)))
    return [getattr(tensor, "_local_tensor", tensor) for tensor in seen]


OPTIONS = {
    "default": {},
    "mixed": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    "always-reshard": {"reshard_after_forward": True},
    "never-reshard": {"reshard_after_forward": False},
    "offload": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
}


@check(options=OPTIONS)
def fp8_gathering_changes_no_bit(folder, options):
    assert_all_same(*map(history, twins(Model(), **OPTIONS[options])))


@check()
def fp8_gathering_follows_the_recipe(folder):
    pair = twins(Model())
    assert_all_same(*map(history, pair))
    for model in pair:
        convert(model, trainable=True, recipe=nn.Recipe(True, True, True))
    assert_all_same(*(history(model, fused=True) for model in pair))


@check(reentrant=[False, True])
def fp8_gathering_with_checkpointing(folder, reentrant):
    model = Model()
    model.call_even = functools.partial(checkpoint, use_reentrant=reentrant)
    assert_all_same(*map(history, twins(model)))


@check()
def fp8_gathering_around_compiled_layers(folder):
    pair = twins(Model())
    for layer in (pair[0].wide, pair[0].transposed, pair[0].grouped):
        layer.compile(backend="aot_eager", fullgraph=True)
    assert_all_same(*map(history, pair))


@check()
def half_the_bytes_travel(folder):
    def bytes_sent(in_fp8):
        layer = fully_shard(nn.Linear(256, 512, False), mesh=mesh(), **OPTIONS["mixed"])
        assert not in_fp8 or nn.gather_in_fp8(layer) == ["weight"]
        with mock.patch.object(dist, "all_gather_into_tensor", wraps=gather) as spy:
            layer(torch.ones(1, 256))
        return sum(call.args[1].nbytes for call in spy.call_args_list)

    gather = dist.all_gather_into_tensor
    assert (bytes_sent(False), bytes_sent(True)) == (2 * 256 * 256, 256 * 256 + 4 * 4)


@check()
def nothing_of_a_resharded_weight_is_kept(folder):
    saved, (model, plain) = [], twins(Model())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(torch.randn(30, 40))
    [weight] = [tensor for tensor in saved if tensor.shape == (512, 256)]
    assert weight.untyped_storage().nbytes() == 0
    with nn.quantize_weights_once():
        plain(torch.randn(30, 40))
        assert len(scope._kept) == 4  # the outermost module's, which stay gathered


@check(case=["columns", "one-shard", "tied"])
def other_weights_are_gathered_as_before(folder, case):
    model, expected, options = Model(), [], {}
    if case == "columns":
        options["shard_placement_fn"] = lambda p: Shard(1) if p.shape == (512, 300) else None
        expected = IN_FP8[1:]
    elif case == "one-shard":
        options["mesh"] = init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("copies", "shards"))
    else:
        model.embedding = torch.nn.Embedding(512, 300)
        model.embedding.weight, expected = model.wide.weight, IN_FP8[1:]
    assert_all_same(*map(history, twins(model, expected, **options)))


@check()
def fp8_gathering_from_the_meta_device_and_a_checkpoint(folder):
    saved, plain = twins(Model())
    assert_all_same(history(saved), history(plain))
    dcp.save(dcp_state.get_model_state_dict(saved), checkpoint_id=folder)
    with torch.device("meta"):
        model = Model()
    assert nn.gather_in_fp8(sharded(model)) == IN_FP8
    model.to_empty(device="cpu")
    dcp.load(state := dcp_state.get_model_state_dict(model), checkpoint_id=folder)
    model.load_state_dict(state, assign=True)
    plain.reshard()
    assert_all_same(history(model), history(plain))


@check()
def fp8_gathering_starts_late_and_survives_freezing(folder):
    pair = [sharded(copy.deepcopy(model)) for model in [Model()] * 2]
    assert_all_same(*map(history, pair))
    assert nn.gather_in_fp8(pair[0]) == nn.gather_in_fp8(pair[0]) == IN_FP8
    for trainable in (True, False, True):
        assert_all_same(*(history(convert(model, trainable=trainable)) for model in pair))


@check()
def fp8_gathering_in_a_language_model(folder):
    from tiny_models import tiny_model

    ids, results = torch.randint(0, 32, (2, 9)), []
    for family in ("llama", "gpt_oss"):
        sizes = {"hidden_size": 256, "intermediate_size": 256}
        model = convert(tiny_model(family, **sizes), trainable=True)
        for in_fp8 in (True, False):
            twin = fully_shard(copy.deepcopy(model), mesh=mesh())
            assert not in_fp8 or any("down_proj" in name for name in nn.gather_in_fp8(twin))
            twin(ids, labels=ids).loss.backward()
            grads = [weight.grad.to_local() for weight in twin.parameters()]
            with torch.no_grad():
                results.append([twin.eval()(ids).logits, *grads])
        assert_all_same(*results[-2:])


@check()
def a_gathered_weight_reads_right_and_refuses_writes(folder):
    layer = nn.Linear(40, 256)
    expected = convert(copy.deepcopy(layer)).weight
    with pytest.raises(ValueError, match="call fully_shard first"):
        nn.gather_in_fp8(layer)
    nn.gather_in_fp8(fully_shard(layer, mesh=mesh()))
    layer.unshard()
    assert layer.trainable
    assert_same(layer.weight.detach(), expected)
    with pytest.raises(RuntimeError, match="call reshard"):
        layer.reset_parameters()


@check(scheme=["ddp", "fsdp", "fsdp-in-fp8"])
def the_scope_and_main_grad_change_no_bit(folder, scheme):
    wrap = DistributedDataParallel if scheme == "ddp" else sharded
    plain = Model()
    model = wrap(convert(copy.deepcopy(plain), trainable=True, recipe=nn.Recipe(main_grad=True)))
    if scheme == "fsdp-in-fp8":
        nn.gather_in_fp8(model)
    assert_all_same(history(model, nn.quantize_weights_once), history(wrap(plain)))


@check()
def an_adapter_on_gathered_experts_is_not_rounded_away(folder):
    import peft

    config = peft.LoraConfig(target_modules=[], target_parameters=["0.down_proj"])
    masters = torch.nn.Sequential(nn.Experts(2, 128, 128))
    frozen = convert(copy.deepcopy(masters))
    arguments = torch.randn(30, 128), torch.arange(60).view(30, 2) % 2, torch.ones(30, 2)
    changes = []
    for model in (masters, frozen):
        torch.manual_seed(1)
        [layer] = peft.inject_adapter_in_model(config, model)
        before = layer(*arguments)
        torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-3)
        if model is masters:
            assert len(nn.gather_in_fp8(fully_shard(layer, mesh=mesh()))) == 2
        changes.append(layer(*arguments) - before)
    assert_near(*changes, 0.08)


@check()
def the_scope_serves_tensor_parallel_shards(folder):
    model = torch.nn.Sequential(nn.Linear(40, 256), nn.Linear(256, 24))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    pair = [parallelize_module(copy.deepcopy(model), mesh(), plan) for _ in range(2)]
    with mock.patch.object(octile, "quantize_with_transpose", wraps=octile.quantize_with_transpose):
        actual = history(pair[0], nn.quantize_weights_once)
        calls = octile.quantize_with_transpose.call_args_list
    assert sum((128, 128) in call.args[1:] for call in calls) == 2 * 2  # layers and steps
    assert_all_same(actual, history(pair[1]))


@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(outcomes, name):
    assert_passed(outcomes, name)
