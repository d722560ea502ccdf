"""Experts that are sharded over two CPU processes, against one process that has them all."""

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
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import octile
from octile import convert, nn
from ranks import RANKS, Checks, assert_passed, mesh
from support import assert_near, assert_same, assert_same_bits
from training_support import assert_all_same, captured

pytestmark = pytest.mark.slow

CHECKS = Checks()
check = CHECKS.add

# No product is longer than a block, so no plan splits K: a row has the same bits in any batch.
EXPERTS, HIDDEN, WIDTH, TOP_K, MAX_TOKENS = 5, 120, 40, 3, 24
OWNED = [range(3), range(3, 5)]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return CHECKS.run(tmp_path_factory.mktemp("ranks"))


def experts(**options):
    return nn.Experts(EXPERTS, HIDDEN, WIDTH, **options)


def sharded(model, over=None, **options):
    model = copy.deepcopy(model)
    nn.shard_experts(model, mesh() if over is None else over, **options)
    return model


def batch(tokens, choices=range(-1, EXPERTS + 1), dtype=torch.float32):
    """The input, the ids, their weights, and a gradient for the output."""
    ids = torch.tensor(choices)[torch.randint(len(choices), (tokens, TOP_K))]
    x, grad = torch.randn(2, tokens, HIDDEN).to(dtype)
    return x, ids, torch.rand(ids.shape), grad


def own(every):
    return every[dist.get_rank()]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def step(layer, x, ids, mix, grad, call=None):
    """The output, and the gradients of the input, the choices' weights and any master weights."""
    x, mix = (each.detach().requires_grad_() for each in (x, mix))
    layer.zero_grad()
    y = (layer if call is None else call)(x, ids, mix)
    y.backward(grad)
    trained = [whole(weight.grad) for weight in layer.parameters() if weight.requires_grad]
    return [y.detach(), x.grad, mix.grad, *trained]


def expected_step(layer, batches):
    """The whole layer on all the tokens, once for each process's experts, and the sums of that."""
    x, ids, mix, grad = map(torch.cat, zip(*batches, strict=True))
    pair = octile.quantize(x, power_of_two=layer.recipe.power_of_two)
    x = octile.dequantize(pair, out_dtype=x.dtype)
    parts = [
        step(layer, x, torch.where((ids >= run.start) & (ids < run.stop), ids, -1), mix, grad)
        for run in OWNED
    ]
    sums = [first + second for first, second in zip(*parts, strict=True)]
    counts = [len(each[0]) for each in batches]
    return [*(own(each.split(counts)) for each in sums[:3]), *(each / RANKS for each in sums[3:])]


CASES = {
    "unequal": lambda: [batch(MAX_TOKENS), batch(7)],
    "bf16": lambda: [batch(9, dtype=torch.bfloat16), batch(1, dtype=torch.bfloat16)],
    "one-has-no-tokens": lambda: [batch(0), batch(11)],
    "one-gets-no-tokens": lambda: [batch(5, [0, 2]), batch(6, [2, -1])],
    "all-dropped": lambda: [batch(3, [-1, -7, EXPERTS, 2**32 + 1]), batch(0)],
}


@check(case=CASES)
def steps_have_the_oracles_bits(folder, case):
    batches = CASES[case]()
    for trainable in (True, False):
        layer = experts(trainable=trainable)
        expected = expected_step(layer, batches)
        for max_tokens in (None, MAX_TOKENS):
            assert_all_same(step(sharded(layer, max_tokens=max_tokens), *own(batches)), expected)


@check(dtype=[torch.float32, torch.bfloat16, torch.float16])
def travelling_in_fp8_changes_no_bit_of_the_output(folder, dtype):
    """Each token's experts are in one process, so no sum is split."""
    batches = [batch(40, run, dtype) for run in reversed(OWNED)]
    x, ids, mix, grad = own(batches)
    x = x * torch.logspace(-2, 1, len(x), dtype=dtype)[:, None]
    for trainable, power_of_two in ((True, False), (True, True), (False, False), (False, True)):
        layer = experts(trainable=trainable, recipe=nn.Recipe(power_of_two))
        parallel = sharded(layer)
        assert_all_same(*(step(each, x, ids, mix, grad)[:3] for each in (parallel, layer)))
        with torch.inference_mode():
            assert_same(parallel(x, ids, mix), layer(x, ids, mix))
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = parallel(x, ids, mix), layer(x, ids, mix)
    assert actual.dtype == torch.bfloat16
    assert_same(actual, expected)


@check()
def a_nan_spoils_only_its_token(folder):
    layer, (x, ids, mix, _) = sharded(experts(), max_tokens=MAX_TOKENS), batch(6, range(EXPERTS))
    ids[1, 0] = -1
    expected = layer(x, ids, mix).detach()
    x[0, 0] = mix[1, 0] = expected[0] = torch.nan
    assert_same(layer(x, ids, mix).detach(), expected)


class Traffic(TorchDispatchMode):
    """The bytes of each all-to-all that this process sends, to itself too."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace and "wait" not in op.name():
            assert "all_to_all" in op.name()
            self.sent.append(args[0].nbytes)
        return op(*args, **(kwargs or {}))


@check(max_tokens=[None, 8])
def a_token_travels_once_to_each_process_that_needs_it(folder, max_tokens):
    layer = sharded(alone := nn.Experts(4, 512, 8), max_tokens=max_tokens)
    ids = torch.tensor([[0, 1], [1, 0], [0, 3], [3, -1], [-1, 4]])
    x = (torch.randn(5, 512) * torch.logspace(-1, 1, 512)).bfloat16().requires_grad_()
    with Traffic() as traffic:
        (y := layer(x, ids, torch.ones(5, 2))).sum().backward()
    assert_near(y, alone(x, ids, torch.ones(5, 2)), 2**-7)  # two more roundings to BF16
    sent, received = (16, 16) if max_tokens else (5, own([6, 4]))
    fp8_row, bf16_row = 512 + 4 * 4 + 2 * 8, 2 * 512
    counts = [] if max_tokens else [RANKS * 7 * 8]
    forward, backward = [sent * fp8_row, received * bf16_row], [sent, received]
    assert traffic.sent == [*counts, *forward, *(rows * bf16_row for rows in backward)]


@check()
def gradients_come_singly_and_as_sums(folder):
    alone, (x, ids, mix, grad) = experts(), batch(9)
    layer = sharded(alone)
    expected = step(layer, x, ids, mix, grad)
    for index, leaf in ((1, x), (2, mix), (4, layer.down_proj)):
        x.requires_grad, mix.requires_grad = leaf is x, leaf is mix
        assert_same(whole(*torch.autograd.grad(layer(x, ids, mix), leaf, grad)), expected[index])
    summing = sharded(alone, average_gradients=False)
    assert_same(step(summing, x, ids, mix, grad)[4], RANKS * expected[4])


@check(trainable=[False, True])
def padded_messages_compile_as_one_graph(folder, trainable):
    layer = sharded(experts(trainable=trainable), max_tokens=MAX_TOKENS)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for _ in range(2):  # the routing changes
        arguments = own([batch(9), batch(4)])
        assert_all_same(step(layer, *arguments, compiled), step(layer, *arguments))
    with torch.no_grad():
        assert_same(compiled(*arguments[:3]), layer(*arguments[:3]))


@check()
def compiled_checkpointing_follows_a_new_recipe(folder):
    layer, arguments = sharded(experts(), max_tokens=MAX_TOKENS), own([batch(9), batch(0)])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def call(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    step(layer, *arguments, call)
    convert(layer, trainable=True, recipe=nn.Recipe(bf16_weight_gradient=True))
    actual = step(layer, *arguments, call)
    assert_all_same(actual, step(layer, *arguments))
    assert_same(actual[-1].bfloat16().float(), actual[-1])


@check()
def exact_messages_break_the_graph(folder):
    layer, arguments = sharded(experts()), own([batch(9), batch(4)])
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="pass max_tokens"):
        torch.compile(layer, backend="eager", fullgraph=True)(*arguments[:3])
    compiled = torch.compile(layer, backend="eager")
    assert_all_same(step(layer, *arguments, compiled), step(layer, *arguments))


@check(reentrant=[False, True])
def checkpointing_changes_no_bit(folder, reentrant):
    layer, arguments = sharded(experts()), own([batch(0, [0]), batch(9, [0, 1])])
    call = functools.partial(checkpoint, layer, use_reentrant=reentrant)
    assert_all_same(step(layer, *arguments, call), step(layer, *arguments))


@check()
def the_scope_quantizes_a_shard_once(folder):
    layer, arguments = sharded(experts()), batch(9)
    expected = step(layer, *arguments)
    with nn.quantize_weights_once(), contextlib.ExitStack() as stack:
        step(layer, *arguments)
        spies = [
            stack.enter_context(mock.patch.object(octile, name, wraps=getattr(octile, name)))
            for name in ("quantize", "quantize_transposed", "quantize_with_transpose")
        ]
        assert_all_same(step(layer, *arguments), expected)
    assert {call.args[0].ndim for spy in spies for call in spy.call_args_list} == {2}


@check(trainable=[False, True])
def each_process_keeps_its_part_of_the_first_ones_weights(folder, trainable):
    layers = [experts(trainable=trainable) for _ in range(RANKS)]
    model = torch.nn.ModuleList([copy.deepcopy(own(layers)), experts(trainable=trainable)])
    model[1].down_proj = model[0].down_proj
    assert nn.shard_experts(model, mesh()) == ["0.gate_up_proj", "0.down_proj", "1.gate_up_proj"]
    assert model[1].down_proj is model[0].down_proj
    assert_same(whole(model[0].down_proj.detach()), layers[0].down_proj.detach())
    shard = model[0].down_proj.to_local()
    held = (shard if trainable else shard.e4m3).untyped_storage().nbytes()
    assert held <= len(OWNED[0]) * HIDDEN * WIDTH * shard.element_size()


@check(trainable=[False, True])
def checkpoints_keep_the_bits(folder, trainable):
    alone, arguments = experts(trainable=trainable), batch(9)
    saved = sharded(alone)
    dcp.save(dcp_state.get_model_state_dict(saved), checkpoint_id=folder)
    layer = experts(device="meta", trainable=trainable)
    nn.shard_experts(layer, mesh())
    layer.to_empty(device="cpu")
    other = fully_shard(experts(trainable=trainable), mesh=mesh())
    for model in (layer, other):
        dcp.load(state := dcp_state.get_model_state_dict(model), checkpoint_id=folder)
        dcp_state.set_model_state_dict(model, state)
        options = dcp_state.StateDictOptions(full_state_dict=True)
        unsharded = experts(trainable=trainable)
        unsharded.load_state_dict(dcp_state.get_model_state_dict(model, options=options))
        assert_same_bits(unsharded.state_dict(), alone.state_dict())
    assert_all_same(step(layer, *arguments), step(saved, *arguments))


@check()
def convert_freezes_and_thaws_shards(folder):
    alone, batches = experts(), CASES["unequal"]()
    layer = sharded(alone)
    for trainable in (False, True):
        expected = expected_step(convert(alone, trainable=trainable), batches)
        assert_all_same(step(convert(layer, trainable=trainable), *own(batches)), expected)


@check(shape=[(1, RANKS), (RANKS, 1)])
def fsdp_shards_the_shards(folder, shape):
    grid = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "ep"))
    for trainable in (True, False):
        alone = nn.Experts(4, HIDDEN, WIDTH, trainable=trainable)
        layer = fully_shard(sharded(alone, grid["ep"]), mesh=grid["dp"])
        arguments = own([batch(9), batch(4)])
        with pytest.raises(TypeError, match="call the module that fully_shard"):
            layer.forward(*arguments[:3])
        actual, expected = step(layer, *arguments), step(sharded(alone), *arguments)
        for pair in zip(actual[:3], expected[:3], strict=True):
            assert_near(*pair, 1e-6)
        # Each process quantizes the transpose of its own tokens, unless they all meet in one.
        for pair in zip(actual[3:], expected[3:], strict=True):
            assert_near(*pair, 1e-6 if shape[0] == 1 else 0.07)


@check(family=["qwen3_moe", "gpt_oss"])
def a_language_model_trains_under_fsdp(folder, family):
    from tiny_models import tiny_model

    alone = convert(
        tiny_model(family, num_hidden_layers=1, layer_types=["full_attention"]),
        lambda name, _: name.endswith("experts"),
        trainable=True,
    )
    model, texts = copy.deepcopy(alone), torch.randint(32, (RANKS, 1, 16))
    names = nn.shard_experts(model, mesh())
    assert len(names) == {"qwen3_moe": 2, "gpt_oss": 4}[family]
    fully_shard(model, mesh=mesh(), ignored_params=set(map(model.get_parameter, names)))
    actual, expected = (
        each(ids, labels=ids) for each, ids in ((model, own(texts)), (alone, texts[:, 0]))
    )
    actual.loss.backward()
    expected.loss.backward()
    assert_near(actual.logits[0], own(expected.logits), 1e-5)
    for name, weight in alone.named_parameters():
        is_rounded_twice = name.endswith("gate_up_proj")
        grad = whole(model.get_parameter(name).grad)
        assert_near(grad, weight.grad, 0.05 if is_rounded_twice else 1e-3)
    torch.optim.AdamW(model.parameters()).step()
    assert model(own(texts), labels=own(texts)).loss < actual.loss


@check()
def bad_sharding_is_refused(folder):
    wrapped, with_state = experts(), experts()
    wrapped.forward = functools.partial(wrapped.forward)
    with_state.norm = torch.nn.RMSNorm(HIDDEN)
    for arguments, options, complaint in (
        ((3, mesh()), {}, "model is a int"),
        ((experts(), dist.group.WORLD), {}, "init_device_mesh"),
        ((experts(), init_device_mesh("cpu", (1, RANKS))), {}, "2 dimensions"),
        ((experts(), mesh()), {"max_tokens": 0}, "max_tokens is 0"),
        ((torch.nn.Linear(2, 2), mesh()), {}, "convert first"),
        ((sharded(experts()), mesh()), {}, "sharded already"),
        ((fully_shard(experts(), mesh=mesh()), mesh()), {}, "before fully_shard"),
        ((wrapped, mesh()), {}, "forward method replaced"),
        ((with_state, mesh()), {}, "state in 'norm'"),
        ((nn.Experts(1, 8, 8), mesh()), {}, "with none"),
    ):
        with pytest.raises((TypeError, ValueError), match=complaint):
            nn.shard_experts(*arguments, **options)
    with (
        mock.patch.object(mesh(), "size", return_value=257),
        pytest.raises(ValueError, match="most 256"),
    ):
        nn.shard_experts(experts(), mesh())


@check()
def bad_calls_are_refused(folder):
    layer, (x, ids, mix, _) = sharded(experts(), max_tokens=4), batch(4)
    assert_same(layer(x, topk_weights=mix, topk_ids=ids), layer(x, ids, mix))
    for arguments, complaint in (
        ((x, ids), "must be input, topk_ids, topk_weights"),
        ((x, ids.tolist(), mix), "topk_ids is a list"),
        ((x, mix, mix), "topk_ids is torch.float32"),
        ((x.to("meta"), ids, mix), "on meta"),
        ((x[:, 1:], ids, mix), r"\[tokens, 120\]"),
        ((x, ids, mix[:, 1:]), r"topk_weights \[4, 2\]"),
        (batch(5)[:3], "max_tokens=4"),
    ):
        with pytest.raises((TypeError, ValueError), match=complaint):
            layer(*arguments)
    layer, top_k = sharded(experts()), own([2, 3])
    with pytest.raises(ValueError, match=r"top_k is \[2, 3\]"):
        layer(x, ids[:, :top_k], mix[:, :top_k])
    dtype = own([torch.bfloat16, torch.float16])
    with pytest.raises(ValueError, match=r"input's dtype is \[torch.bfloat16, torch.float16\]"):
        layer(x.to(dtype), ids, mix)
    with torch.autocast("cpu", dtype), pytest.raises(ValueError, match="output's dtype is"):
        layer(x, ids, mix)
    with pytest.raises(ValueError, match=r"input.requires_grad is \[1, 0\]"):
        layer(x.requires_grad_(own([True, False])), ids, mix)


@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(outcomes, name):
    assert_passed(outcomes, name)


@pytest.fixture
def mesh_of_one(back_end, tmp_path, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    library = "nccl" if back_end == "cuda" else "gloo"
    dist.init_process_group(library, (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield init_device_mesh(back_end, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("trainable", [False, True])
def test_a_mesh_of_one_process(mesh_of_one, device, trainable):
    """All that one GPU can show: the kernels, NCCL, and the capture of a step."""
    alone, arguments = experts(trainable=trainable), batch(MAX_TOKENS, dtype=torch.bfloat16)
    expected = step(alone, *arguments)
    for max_tokens in (None, MAX_TOKENS):
        layer = sharded(alone, mesh_of_one, max_tokens=max_tokens)
        for pair in zip(step(layer, *arguments)[:3], expected, strict=False):
            assert_near(*pair, 0.01)  # a GPU's plan depends on the number of rows
    if device == "cuda":
        graph, results = captured(lambda: step(layer, *arguments))
        for argument, new in zip(arguments, batch(MAX_TOKENS), strict=True):
            argument.copy_(new)
        graph.replay()
        replayed = [result.clone() for result in results]
        graph.reset()  # or NCCL would wait for it when the group is destroyed
        assert_all_same(replayed, step(layer, *arguments))


def test_adapters_on_sharded_experts_are_refused(mesh_of_one, device):
    peft = pytest.importorskip("peft")
    first, second = (torch.nn.ModuleDict({"experts": experts()}) for _ in range(2))
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    nn.shard_experts(first, mesh_of_one)
    with pytest.raises(ValueError, match="use fully_shard"):
        peft.get_peft_model(first, config)
    with pytest.raises(ValueError, match="use fully_shard"):
        nn.shard_experts(peft.get_peft_model(second, config), mesh_of_one)


def test_an_optimizer_from_before_sharding_is_refused(mesh_of_one, device):
    layer = experts()
    earlier = torch.optim.SGD(layer.parameters(), 1.0)
    nn.shard_experts(layer, mesh_of_one)
    with pytest.raises(RuntimeError, match="shard_experts has since replaced"):
        earlier.step()
    torch.optim.SGD(layer.parameters(), 1.0).step()
