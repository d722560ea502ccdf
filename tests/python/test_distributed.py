"""The layers in two CPU processes, against one."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from octile import convert, nn
from ranks import RANKS, Checks, assert_passed, mesh
from support import assert_near, assert_same, assert_same_bits, int32

pytestmark = pytest.mark.slow

CHECKS = Checks()
check = CHECKS.add


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return CHECKS.run(tmp_path_factory.mktemp("ranks"))


class Model(torch.nn.Module):
    """Two ranks cut each of its weights inside a block, or unevenly."""

    def __init__(self, linear=nn.Linear):
        super().__init__()
        self.dense, self.grouped = linear(40, 301), nn.GroupedLinear(3, 301, 24, bias=True)
        self.experts = nn.Experts(3, 24, 200)

    def forward(self, x, offsets):
        rows = self.grouped(self.dense(x), offsets)
        ids = torch.arange(2 * len(x)).view(-1, 2) % 3
        return rows + self.experts(rows, ids, torch.ones(ids.shape))


def batches():
    """Each rank leaves a different group without rows."""
    return [(torch.randn(30, 40), int32(ends)) for ends in ([0, 9, 30], [20, 30, 30])]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_trains_alike(together, alone):
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in (alone, together)]
    for _ in range(2):
        every = batches()
        outputs = [alone(*batch) for batch in every]
        (sum(output.square().mean() for output in outputs) / RANKS).backward()
        output = together(*every[dist.get_rank()])
        output.square().mean().backward()
        assert_near(output, outputs[dist.get_rank()], 1e-5)
        for actual, expected in zip(together.parameters(), alone.parameters(), strict=True):
            assert actual.requires_grad == expected.requires_grad
            if expected.requires_grad:
                assert_near(whole(actual.grad), expected.grad, 1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def sharded(model, **options):
    fully_shard(model.dense, mesh=mesh(), **options)
    return fully_shard(model, mesh=mesh(), **options)


def assert_sharded_in_fp8(weight):
    assert weight.to_local().e4m3.numel() < 0.7 * weight.numel()


@check()
def parallel_layers(folder):
    from parallel_layers import expert_parallel_errors, tensor_parallel_errors

    for measure in (tensor_parallel_errors, expert_parallel_errors):
        errors = measure(torch.device("cpu"))
        assert all(error < 1e-5 for error in errors.values()), (measure.__name__, errors)


@check(trainable=[False, True])
def ddp(folder, trainable):
    alone, other = (convert(Model(), trainable=trainable) for _ in range(2))
    # DDP sends the first rank's weights to the second.
    together = DistributedDataParallel(other if dist.get_rank() else copy.deepcopy(alone))
    assert_trains_alike(together, alone)


@check(trainable=[False, True])
def fsdp_after_convert(folder, trainable):
    alone = convert(Model(), trainable=trainable)
    together = sharded(copy.deepcopy(alone))
    assert_trains_alike(together, alone)
    for weight in () if trainable else (together.dense.weight, together.experts.gate_up_proj):
        assert_sharded_in_fp8(weight)


@check(trainable=[False, True])
def convert_after_fsdp(folder, trainable):
    alone = Model(torch.nn.Linear)
    together = sharded(copy.deepcopy(alone))
    with torch.no_grad():
        together(*batches()[0])
    convert(together, trainable=trainable)
    assert isinstance(together.dense, nn.Linear)
    assert_trains_alike(together, convert(alone, trainable=trainable))
    assert together.dense.trainable == trainable


@check()
def fsdp_in_mixed_precision(folder):
    alone, batch = convert(Model()), batches()[0]
    together = sharded(copy.deepcopy(alone), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert_same(together(*batch), alone.bfloat16()(batch[0].bfloat16(), batch[1]))


@check()
def a_shard_reads_right_and_refuses_writes(folder):
    alone = convert(Model())
    together = sharded(copy.deepcopy(alone))
    for actual, expected in zip(together.parameters(), alone.parameters(), strict=True):
        assert_same(actual.full_tensor(), expected)
    with pytest.raises(RuntimeError, match="use load_state_dict"):
        together.dense.reset_parameters()
    with pytest.raises(RuntimeError, match="load_state_dict"):
        together.state_dict()["dense.weight"].copy_(together.dense.weight * 2)


def mlp(hidden):
    linear = torch.nn.Linear
    return torch.nn.Sequential(linear(40, hidden), torch.nn.GELU(), linear(hidden, 24))


def in_parallel(model):
    return parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def compare_tensor_parallel(together, alone, tolerance):
    x, grad = torch.randn(2, 15, 40, requires_grad=True), torch.randn(2, 15, 24)
    results = []
    for model in (together, alone):
        leaves, y = [x, *(p for p in model.parameters() if p.requires_grad)], model(x)
        results.append([y, *map(whole, torch.autograd.grad(y, leaves, grad))])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, tolerance)


@check(trainable=[False, True])
def tensor_parallel_in_either_order(folder, trainable):
    plain = mlp(512)
    alone = convert(copy.deepcopy(plain), trainable=trainable)
    for together in (
        in_parallel(copy.deepcopy(alone)),
        convert(in_parallel(plain), trainable=trainable),
    ):
        compare_tensor_parallel(together, alone, 1e-5)
        for layer in () if trainable else together[::2]:
            assert_sharded_in_fp8(layer.weight)


@check()
def tensor_parallel_inside_blocks(folder):
    alone = convert(mlp(300))
    together = in_parallel(copy.deepcopy(alone))
    assert_same(together[2].weight.full_tensor(), alone[2].weight)
    compare_tensor_parallel(together, alone, 0.08)


@check(trainable=[False, True])
def sharded_checkpoint(folder, trainable):
    alone, batch = convert(Model(), trainable=trainable), batches()[0]
    dcp.save(dcp_state.get_model_state_dict(sharded(copy.deepcopy(alone))), checkpoint_id=folder)
    with torch.device("meta"):
        model = convert(Model(), trainable=trainable)
    sharded(model).to_empty(device="cpu")
    dcp.load(state := dcp_state.get_model_state_dict(model), checkpoint_id=folder)
    dcp_state.set_model_state_dict(model, state)
    assert_same(model(*batch), alone(*batch))

    options = dcp_state.StateDictOptions(full_state_dict=True)
    other = convert(Model(), trainable=trainable)
    other.load_state_dict(dcp_state.get_model_state_dict(model, options=options))
    assert_same_bits(other.state_dict(), alone.state_dict())


@check()
def whole_weights_load_into_frozen_shards(folder):
    alone, batch = Model(), batches()[0]
    with torch.device("meta"):
        model = convert(Model())
    sharded(model).to_empty(device="cpu")
    options = dcp_state.StateDictOptions(full_state_dict=True)
    dcp_state.set_model_state_dict(model, alone.state_dict(), options=options)
    assert_same(model(*batch), convert(alone)(*batch))


@check(is_sharded=[False, True])
def a_checkpoint_in_fp8_is_not_read_into_master_weights(folder, is_sharded):
    saved, model = (torch.nn.Sequential(nn.Linear(40, 301, trainable=t)) for t in (False, True))
    before = copy.deepcopy(model.state_dict())
    for each in (saved, model) if is_sharded else ():
        fully_shard(each, mesh=mesh())
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    with pytest.raises(dcp.CheckpointException, match=r"has 0\.weight in FP8"):
        dcp.load(model.state_dict(), checkpoint_id=folder)
    assert_same_bits({key: whole(value) for key, value in model.state_dict().items()}, before)

    dcp.load(convert(model).state_dict(), checkpoint_id=folder)
    assert_same(whole(convert(model, trainable=True)[0].weight), whole(saved[0].weight))
    data = {"0.weight": torch.empty(301, 40, dtype=torch.float8_e4m3fn)}
    dcp.load(data, checkpoint_id=folder)
    assert data["0.weight"].float().abs().max() == 448


@check()
def shards_under_an_adapter_get_master_weights_without_gradients(folder):
    import peft

    model, x = torch.nn.Sequential(nn.Linear(40, 301, trainable=False)), torch.randn(3, 40)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), model)
    expected, base = model(x), model[0].base_layer
    convert(fully_shard(model, mesh=mesh()), trainable=True)
    assert base.trainable
    assert not base.weight.requires_grad
    assert_near(model(x), expected, 1e-5)


@check()
def checkpoint_of_whole_layers(folder):
    saved, model = convert(Model()), convert(Model())
    dcp.save(dcp_state.get_model_state_dict(DistributedDataParallel(saved)), checkpoint_id=folder)
    dcp.load(dcp_state.get_model_state_dict(model), checkpoint_id=folder)
    assert_same_bits(model.state_dict(), saved.state_dict())

    saved, wrapped = convert(mlp(300)), DistributedDataParallel(convert(mlp(300)))
    dcp_state.set_model_state_dict(wrapped, saved.state_dict())
    assert_same_bits(wrapped.module.state_dict(), saved.state_dict())


@check()
def a_checkpoint_changes_its_sharding(folder):
    saved, x = convert(mlp(512)), torch.randn(5, 40)
    dcp.save(fully_shard(copy.deepcopy(saved), mesh=mesh()).state_dict(), checkpoint_id=folder)
    for model in (convert(mlp(512)), in_parallel(convert(mlp(512)))):
        dcp.load(model.state_dict(), checkpoint_id=folder)
        assert_near(model(x), saved(x), 1e-5)


@check(enable_expert_parallel=[False, True])
def transformers_own_parallelism(folder, enable_expert_parallel):
    import transformers
    from transformers.distributed import DistributedConfig

    from tiny_models import logits, tiny_model

    sizes = "num_attention_heads", "num_key_value_heads", "num_local_experts", "num_experts_per_tok"
    alone = tiny_model("mixtral", num_hidden_layers=1, **dict.fromkeys(sizes, 4))
    alone.save_pretrained(folder)
    dist.barrier()
    plan = DistributedConfig(tp_size=RANKS, enable_expert_parallel=enable_expert_parallel)
    together = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=plan, attn_implementation="eager", use_kernels=False
    )
    assert_near(logits(convert(together)), logits(convert(alone)), 2e-3)
    if enable_expert_parallel:
        assert_sharded_in_fp8(together.model.layers[0].mlp.experts.gate_up_proj)
    together.save_pretrained(folder / "fp8")
    assert_same_bits(nn.from_pretrained(folder / "fp8").state_dict(), alone.state_dict())


@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(outcomes, name):
    assert_passed(outcomes, name)
