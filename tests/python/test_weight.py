"""An FP8 weight is right in code that knows nothing of Octile."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import functional, init

import octile
import oracle
from octile import nn
from oracle import E4M3
from support import assert_near, assert_same, assert_same_bits

E8M0 = torch.float8_e8m0fnu
# Rounding normal values to e4m3 leaves an error of 2.65%.
ROUNDING = 0.03


def frozen(dtype=torch.float32):
    """A layer whose blocks differ in size, and its weight's values."""
    layer = nn.Linear(200, 136, bias=False, dtype=dtype, trainable=False)
    data, scales = oracle.quantize(torch.randn(136, 200), 128, power_of_two=True)
    scales = scales * 2.0 ** torch.arange(4).view(2, 2)
    layer.load_state_dict({"weight": data, "weight_scale_inv": scales})
    return layer, oracle.values((data, scales)).to(dtype)


def test_it_is_a_parameter_of_a_torch_linear(device):
    layer, _ = frozen(torch.bfloat16)
    [weight] = layer.parameters()
    assert isinstance(layer, torch.nn.Linear)
    assert isinstance(weight, torch.nn.Parameter)
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((136, 200), torch.bfloat16, False)
    assert (weight.e4m3.dtype, weight.nbytes) == (E4M3, 136 * 200 + 16)
    assert layer.weight_scale_inv is weight.scales


READS = {
    "linear": lambda w: functional.linear(torch.eye(200), w),
    "transpose": lambda w: w.T.contiguous(),
    "views": lambda w: w.view(8, 17, 200)[3:, 5, ::3].unsqueeze(0) + 0,
    "chunks": lambda w: torch.cat(w.chunk(3)[::-1]),
    "gather": lambda w: w[torch.tensor([135, 0])],
    "cast": lambda w: w.data.double(),
    "bits": lambda w: w.view(torch.int32).clone(),
    "list": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.cpu().numpy()),
    "like": lambda w: torch.ones_like(w) + w.new_zeros(200),
    "clone": lambda w: w.clone().add_(1e-3),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_operation_reads_the_real_weight(device, read, mode):
    layer, values = frozen()
    with mode():
        assert torch.equal(READS[read](layer.weight), READS[read](values))


def test_gradients_pass_through_other_operations(device):
    (layer, values), x = frozen(), torch.eye(200, requires_grad=True)
    functional.linear(x, layer.weight).sum().backward()
    assert_near(x.grad[0], values.sum(0), 1e-6)


def test_other_operations_compile(device):
    torch.compiler.reset()
    layer, values = frozen()
    read = torch.compile(lambda x: x * layer.weight.T[3], backend="aot_eager", fullgraph=True)
    assert_same(read(torch.ones(136)), values[:, 3])


def test_products_take_it_as_an_operand(device):
    (layer, _), x = frozen(), torch.randn(5, 200)
    for operand in (layer.weight, (layer.weight, layer.weight_scale_inv)):
        assert_same(octile.gemm(octile.quantize(x), operand, out_dtype=torch.float32), layer(x))


WRITES = {
    "copy": lambda w, new: w.copy_(new),
    "data": lambda w, new: setattr(w, "data", w.data.copy_(new)),
    "sum": lambda w, new: w.data.add_(new * 20),
    "product": lambda w, new: w.mul_(3),
    "rows": lambda w, new: w[100:].copy_(new[100:] * 20),
    "column": lambda w, new: w.T.__setitem__(7, 30.0),
    "mask": lambda w, new: w.__setitem__(new > 0, 0.0),
    "out": lambda w, new: torch.neg(new, out=w),
    "foreach": lambda w, new: torch._foreach_copy_([w], [new]),
}


@pytest.mark.parametrize("write", WRITES)
def test_any_write_gives_the_new_weight_in_the_same_memory(device, write):
    (layer, values), new = frozen(), torch.randn(136, 200)
    memory = layer.weight.e4m3.data_ptr(), layer.weight_scale_inv.data_ptr()
    for weight in (layer.weight, values):
        WRITES[write](weight, new)
    assert_near(layer(torch.eye(200)).T, values, ROUNDING)
    assert (layer.weight.e4m3.data_ptr(), layer.weight_scale_inv.data_ptr()) == memory


def test_assigning_data_leaves_the_old_data_as_it_was(device):
    (first, values), (second, others) = frozen(), frozen()
    old, row = first.weight.data, first.weight[3]
    first.weight.data = others.clone()
    assert_near(first(torch.eye(200)).T, others, ROUNDING)
    assert_same(row, values[3])
    first.weight.data = old
    first.weight.data, second.weight.data = second.weight.data, first.weight.data
    assert_same(first.weight, others)
    assert_same(second.weight, values)


def test_misreading_a_weight_names_the_way_out():
    (layer, _), plain = frozen(), torch.nn.Linear(200, 136, bias=False)
    state = layer.state_dict()
    with pytest.raises(RuntimeError, match=r"octile\.convert"):
        plain.load_state_dict(state, strict=False)
    with pytest.raises(NotImplementedError, match="named_parameters"):
        state["weight"] + state["weight"]
    plain.weight.data = layer.weight.data
    with pytest.raises(RuntimeError, match="dequantize"):
        plain(torch.ones(200))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_blocks_that_a_write_leaves_alone_keep_their_bits(device, dtype):
    layer = nn.Linear(200, 136, bias=False, dtype=dtype, trainable=False)
    before = copy.deepcopy(layer.state_dict())
    layer.weight.copy_(layer.weight.clone())
    assert_same_bits(layer.state_dict(), before)
    layer.weight[135, 199] = 7
    assert layer.weight[135, 199].item() == pytest.approx(7)
    assert_same(layer.weight.e4m3[:128], before["weight"][:128])
    assert_same(layer.weight_scale_inv[0], before["weight_scale_inv"][0])


@pytest.mark.parametrize("size", [0.003, 0.01, 0.02])
def test_a_small_update_is_neither_rounded_away_nor_magnified(device, size):
    weight = nn.Linear(512, 512, trainable=False).weight
    values = weight.clone()
    update = values * size * torch.randn(512, 512)
    surviving = ((weight.add_(update) - values) * update).sum() / update.square().sum()
    assert surviving.item() == pytest.approx(1, abs=0.05)


def test_copying_the_original_weight_in_rounds_it_to_nearest(device):
    original = torch.randn(136, 200)
    layer, _ = frozen()
    layer.load_state_dict({"weight": original})
    before = copy.deepcopy(layer.state_dict())
    layer.weight.copy_(original)
    assert_same_bits(layer.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_initializers_draw_the_right_distribution(device, dtype):
    weight = frozen(dtype)[0].weight
    for draw in (init.normal_, init.trunc_normal_):
        draw(weight, std=0.02)
        assert weight.float().std().item() == pytest.approx(0.02, rel=0.03)
        assert 0.06 < weight.abs().max() < 0.12


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda layer: layer.weight.copy_(layer.weight.e4m3), "load_state_dict"),
        (lambda layer: layer.weight.t_(), "new Parameter"),
        (lambda layer: setattr(layer.weight, "data", torch.ones(3)), r"\[3\].*new Parameter"),
        (lambda layer: setattr(layer, "weight_scale_inv", torch.ones(2, 2)), "load_state_dict"),
        (lambda layer: layer.state_dict()["weight"].copy_(torch.ones(136, 200)), "load_state_dict"),
        (lambda layer: layer.state_dict()["weight"].data[3:].fill_(1), "load_state_dict"),
        (lambda layer: layer.requires_grad_()(torch.ones(200)), "trainable=True"),
    ],
)
def test_what_cannot_be_right_names_the_way_out(device, write, message):
    layer, values = frozen()
    with pytest.raises((ValueError, RuntimeError, AttributeError), match=message):
        write(layer)
    assert_same(layer.weight.detach(), values)


@pytest.mark.parametrize("scales_dtype", [torch.float32, E8M0])
def test_a_state_dict_takes_another_s_entries_in_place(device, scales_dtype):
    (source, values), (layer, _) = frozen(), frozen()
    for each, factor in ((source, 1), (layer, 4)):
        scales = (each.weight_scale_inv * factor).to(scales_dtype)
        each.load_state_dict({"weight": each.weight.e4m3, "weight_scale_inv": scales})
    for key, entry in layer.state_dict().items():
        entry.detach()[:].copy_(source.state_dict()[key])
    assert_same(layer.weight, values)


def test_loading_never_moves_a_layer_s_memory(device):
    (layer, _), (other, values) = frozen(), frozen()
    data, scales = layer.weight.e4m3, layer.weight_scale_inv
    narrow = {"weight": other.weight.e4m3, "weight_scale_inv": other.weight_scale_inv.to(E8M0)}
    for state in (narrow, {"weight": values}, other.state_dict(keep_vars=True)):
        layer.reset_parameters()
        layer.load_state_dict(state)
        assert_near(oracle.values((data, scales)), values, ROUNDING)


def test_a_captured_graph_sees_loaded_weights(gpu):
    (layer, _), (other, _), x = frozen(), frozen(), torch.randn(5, 200)
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    scales = other.weight_scale_inv.to(E8M0)
    layer.load_state_dict({"weight": other.weight.e4m3, "weight_scale_inv": scales})
    graph.replay()
    assert_same(y, other(x))


def through_torch_save(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: through_torch_save(model, weights_only=False),
    ],
)
def test_copies_are_equal_and_apart(device, duplicate, trainable):
    model = torch.nn.Sequential(*(nn.Linear(40, 40, trainable=trainable) for _ in range(2)))
    model[1].weight = model[0].weight
    twin, x = duplicate(model), torch.randn(3, 40)
    expected = model(x)
    init.zeros_(model[0].weight)
    assert_same(twin(x), expected)
    assert twin[0].weight is twin[1].weight
    assert twin[0].trainable == trainable


def test_a_state_dict_is_saved_as_plain_tensors(device):
    state = frozen()[0].state_dict()
    loaded = through_torch_save(state, weights_only=True)
    assert_same_bits(loaded, state)
    assert {type(entry) for entry in loaded.values()} == {torch.Tensor}


def test_moving_a_model_keeps_shared_weights_shared(device):
    first, (second, _) = frozen()[0], frozen()
    second.weight = first.weight
    torch.nn.Sequential(first, second).to("cpu", torch.bfloat16)
    assert first.weight is second.weight
    assert (first.weight.dtype, first.weight.e4m3.device.type) == (torch.bfloat16, "cpu")


def test_an_earlier_state_dict_with_e8m0_scales_follows_the_layer(device):
    layer = nn.Linear(256, 128, bias=False, trainable=False)
    data, scales = octile.quantize(torch.randn(128, 256), block=(128, 128), power_of_two=True)
    layer.load_state_dict({"weight": data, "weight_scale_inv": scales.to(E8M0)})
    earlier = layer.state_dict()
    layer.load_state_dict({"weight": data, "weight_scale_inv": (4 * scales).to(E8M0)})
    assert_same_bits(earlier, layer.state_dict())
    layer.load_state_dict({"weight": data, "weight_scale_inv": 3 * scales})
    with pytest.raises(RuntimeError, match="out of date"):
        earlier["weight_scale_inv"].float()
