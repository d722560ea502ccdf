"""The layer that holds a mixture's experts."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import octile
import oracle
from octile import nn
from oracle import E4M3
from support import assert_near, assert_same, assert_same_bits
from training_support import WeightedProduct

COUNT, HIDDEN, TOKENS = 3, 136, 150
# Up starts on a block, early in one, halfway, and late, where its scales' shape is ambiguous.
WIDTHS = [128, 40, 192, 200]
BOTH_PATHS = pytest.mark.parametrize("width", [128, 200], ids=["fused", "stepwise"])
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def stored_experts(width, scales_dtype=torch.float32):
    """A checkpoint's entries. Blocks differ in size, so that a misplaced scale shows."""
    tensors = {}
    for expert in range(COUNT):
        for projection in PROJECTIONS:
            shape = (HIDDEN, width) if projection == "down_proj" else (width, HIDDEN)
            data, scales = oracle.quantize(torch.randn(shape) / 16, 128, power_of_two=True)
            scales = scales * 2.0 ** torch.randint(-2, 2, scales.shape)
            key = f"{expert}.{projection}.weight"
            tensors[key], tensors[f"{key}_scale_inv"] = data.contiguous(), scales.to(scales_dtype)
    return tensors


def stacked_values(tensors):
    def values(projection):
        keys = [f"{expert}.{projection}.weight" for expert in range(COUNT)]
        return torch.stack([oracle.values((tensors[k], tensors[f"{k}_scale_inv"])) for k in keys])

    gate, up, down = map(values, PROJECTIONS)
    return {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}


def loaded(tensors, width, trainable):
    layer = nn.Experts(COUNT, HIDDEN, width, trainable=trainable)
    layer.load_state_dict(tensors)
    return layer


def trained(layer):
    return [weight for weight in layer.parameters() if weight.requires_grad]


def inputs(tokens=TOKENS, requires_grad=False):
    """Some choices are dropped, and some repeat."""
    x = torch.randn(tokens, HIDDEN, requires_grad=requires_grad)
    ids = torch.randint(-1, COUNT + 1, (tokens, 2))
    return x, ids, torch.rand(tokens, 2, requires_grad=requires_grad)


def rounded(x, block_rows=1):
    return oracle.values(oracle.quantize(x, block_rows))


class Product(torch.autograd.Function):
    """`x @ weight.T` in FP64, with each operand of the three products rounded to e4m3."""

    @staticmethod
    def forward(ctx, x, weight, is_master):
        ctx.operands = x, rounded(weight, 128) if is_master else weight
        return rounded(x) @ ctx.operands[1].T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.operands
        return rounded(grad) @ weight, rounded(grad.T) @ rounded(x.T).T, None


def reference(x, ids, mix, gate_up_proj, down_proj, is_master=False):
    total = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(COUNT):
        tokens, choices = (ids == expert).nonzero().T
        sums = [
            Product.apply(x.double()[tokens], half, is_master)
            for half in gate_up_proj[expert].chunk(2)
        ]
        hidden, shares = oracle.gated(torch.cat(sums, 1), octile.Gate()), mix[tokens, choices]
        if hidden.shape[1] % 128 == 0:
            output = WeightedProduct.apply(hidden, down_proj[expert], shares, False, is_master)
        else:
            output = Product.apply(hidden, down_proj[expert], is_master) * shares[:, None]
        total = total.index_add(0, tokens, output)
    return total


def assert_near_oracle(actual, expected):
    """What is left is the rare value that a sum's last bits tip to the next e4m3 number."""
    assert_near(actual, expected, 0.015 if actual.is_cuda else 0.002)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("scales_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_fp8_weights_keep_their_bits_and_meaning(device, width, scales_dtype):
    tensors, arguments = stored_experts(width, scales_dtype), inputs()
    layer = loaded(tensors, width, trainable=False).half().float()
    assert_same_bits(layer.state_dict(), tensors)
    for name, values in stacked_values(tensors).items():
        assert_same(layer.get_parameter(name), values)
    assert_near_oracle(layer(*arguments), reference(*arguments, **stacked_values(tensors)))


def test_inference_is_one_call_of_moe(device):
    layer, arguments = nn.Experts(COUNT, HIDDEN, 192, trainable=False), inputs(requires_grad=True)
    gate_up = layer.gate_up_proj.e4m3, layer.gate_up_proj_scale_inv
    down = layer.down_proj.e4m3, layer.down_proj_scale_inv
    with torch.no_grad():
        assert_same(layer(*arguments), octile.moe(arguments[0], gate_up, down, *arguments[1:]))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("trainable", [False, True])
def test_gradients(device, width, trainable):
    tensors, (x, ids, mix) = stored_experts(width), inputs(requires_grad=True)
    layer, grad = loaded(tensors, width, trainable), torch.randn(TOKENS, HIDDEN)
    exact = {name: value.requires_grad_() for name, value in stacked_values(tensors).items()}
    actual, expected = layer(x, ids, mix), reference(x, ids, mix, **exact, is_master=trainable)
    assert_near_oracle(actual, expected)
    actual_grads = torch.autograd.grad(actual, [x, mix, *trained(layer)], grad)
    leaves = [x, mix, *(exact.values() if trainable else ())]
    for pair in zip(actual_grads, torch.autograd.grad(expected, leaves, grad), strict=True):
        assert_near_oracle(*pair)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("down", [1 / 128, 1 / 4096], ids=["output", "activation"])
def test_fp16_tokens_give_the_finite_sum(device, trainable, requires_grad, down):
    """Gate and up are 512, so their product is 2^18, and the expert's output 2^18 or 2^13."""
    layer = nn.Experts(1, 128, 128, dtype=torch.float16, trainable=trainable)
    weights = {
        "gate_up_proj": torch.ones(1, 256, 128),
        "down_proj": torch.full((1, 128, 128), down),
    }
    layer.load_state_dict(weights)
    x = torch.full((3, 128), 4.0, dtype=torch.float16, requires_grad=requires_grad)
    y = layer(x, torch.zeros(3, 1, dtype=torch.int64), torch.full((3, 1), 1 / 16))
    assert y.dtype == torch.float16
    assert_same(y, torch.full((3, 128), 2**18 * 128 * down / 16))


@pytest.mark.parametrize("needy", [0, 2])
@BOTH_PATHS
def test_either_input_alone_gets_its_gradient(device, width, needy):
    arguments = inputs()
    arguments[needy].requires_grad_()
    nn.Experts(COUNT, HIDDEN, width, trainable=False)(*arguments).sum().backward()
    assert arguments[needy].grad.any()


def test_bf16_gradients_of_the_choices_weights_in_any_strides(device):
    layer = nn.Experts(COUNT, HIDDEN, 120, dtype=torch.bfloat16)
    x, ids, mix = inputs()
    x, grad = x.bfloat16(), torch.randn(TOKENS, HIDDEN).bfloat16()
    ids, mix = ids.T.contiguous().T, mix.T.contiguous().T.requires_grad_()
    [actual] = torch.autograd.grad(layer(x, ids, mix), mix, grad)
    with torch.no_grad():
        alone = [layer(x, ids, weights.expand(TOKENS, 2)) for weights in torch.eye(2)]
    expected = torch.stack([(y.double() * grad).sum(1) for y in alone], 1)
    assert_near(actual, expected, 2**-8)  # each product is rounded to BF16


@pytest.mark.parametrize("trainable", [False, True])
@BOTH_PATHS
def test_other_derivatives_raise(device, width, trainable):
    layer, (x, *routing) = nn.Experts(COUNT, HIDDEN, width, trainable=trainable), inputs()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        layer(forward_ad.make_dual(x, torch.ones_like(x)), *routing)
    loss = layer(x.requires_grad_(), *routing).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("trainable", [False, True])
@BOTH_PATHS
def test_dropped_choices_and_no_tokens(device, width, trainable):
    layer = nn.Experts(COUNT, HIDDEN, width, trainable=trainable)
    for tokens in (0, 5):
        x, ids, mix = inputs(tokens, requires_grad=True)
        output = layer(x, ids.fill_(-1), mix + torch.nan)
        assert_same(output, torch.zeros_like(x))
        grads = torch.autograd.grad(output.sum(), [x, mix, *trained(layer)])
        assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("trainable", [False, True])
@BOTH_PATHS
def test_the_output_has_autocast_s_dtype_or_the_input_s(device, width, trainable):
    layer, (x, *routing) = nn.Experts(COUNT, HIDDEN, width, trainable=trainable), inputs()
    assert layer(x.half(), *routing).dtype == torch.float16
    with torch.autocast(device, torch.bfloat16):
        assert layer(x, *routing).dtype == torch.bfloat16


@pytest.mark.parametrize("reentrant", [False, True])
@BOTH_PATHS
def test_activation_checkpointing_changes_no_bit(device, width, reentrant):
    layer, arguments = nn.Experts(COUNT, HIDDEN, width), inputs(requires_grad=True)
    twin = copy.deepcopy(layer)
    layer(*arguments).square().sum().backward()
    checkpoint(twin, *arguments, use_reentrant=reentrant).square().sum().backward()
    assert_same(twin.gate_up_proj.grad, layer.gate_up_proj.grad)


@pytest.mark.parametrize("width", WIDTHS)
def test_master_weights_and_fp8_weights_load_into_each_other(device, width):
    tensors = stored_experts(width)
    master = loaded(tensors, width, trainable=True).state_dict()
    assert_same_bits(master, {name: v.float() for name, v in stacked_values(tensors).items()})

    quantized = loaded(master, width, trainable=False).state_dict()
    data, scales = oracle.quantize(master["gate_up_proj"][2, width:], 128)
    assert_same(quantized["2.up_proj.weight"], data)
    assert_same(quantized["2.up_proj.weight_scale_inv"], scales)


@pytest.mark.parametrize(
    ("trainable", "requires_grad"), [(False, False), (False, True), (True, True)]
)
@BOTH_PATHS
def test_compiles_to_one_graph_for_any_number_of_tokens(device, width, trainable, requires_grad):
    torch.compiler.reset()
    layer = nn.Experts(COUNT, HIDDEN, width, trainable=trainable)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (30, 141):
        arguments = inputs(tokens, requires_grad)
        outputs = compiled(*arguments), layer(*arguments)
        torch.testing.assert_close(*outputs)
        if requires_grad:
            grads = (torch.autograd.grad(output.sum(), arguments[0]) for output in outputs)
            torch.testing.assert_close(*grads)


def test_bad_weights_are_refused_before_any_is_copied(device):
    layer, good = nn.Experts(COUNT, HIDDEN, 200, trainable=False), stored_experts(200)
    before = copy.deepcopy(layer.state_dict())
    key, scales_key = "1.down_proj.weight", "1.down_proj.weight_scale_inv"
    for changes, message in [
        ({key: None}, f"{key} is missing"),
        ({scales_key: None}, "no weight_scale_inv comes with it"),
        ({key: good[key].T}, r"has shape \[200, 136\]; it must be \[136, 200\]"),
        ({scales_key: torch.ones(1, 1)}, r"must be \[2, 2\], one for each 128x128 block"),
        ({key: good[key].float(), scales_key: None}, "must be stored alike"),
    ]:
        tensors = {name: value for name, value in (good | changes).items() if value is not None}
        with pytest.raises(ValueError, match=message):
            layer.load_state_dict(tensors)
    # These blocks may straddle gate and up, or may not.
    stack = {"gate_up_proj": torch.ones(COUNT, 400, HIDDEN).to(E4M3)}
    with pytest.raises(ValueError, match="gate_proj, up_proj and down_proj apart"):
        layer.load_state_dict(stack | {"gate_up_proj_scale_inv": torch.ones(COUNT, 4, 2)})
    assert_same_bits(layer.state_dict(), before)


def test_bad_arguments(device):
    layer, (x, ids, mix) = nn.Experts(COUNT, HIDDEN, 64), inputs()
    for arguments, error, message in [
        ((x[None], ids, mix), ValueError, r"must be \[tokens, 136\]"),
        ((x.double(), ids, mix), ValueError, "input has dtype torch.float64"),
        ((x, mix, ids), ValueError, "topk_ids has dtype torch.float32"),
        ((x, ids.tolist(), mix), TypeError, "topk_ids is a list"),
        ((x, ids, mix[:, :1]), ValueError, r"both must be \[150, top_k\]"),
        ((x, ids.to("meta"), mix), ValueError, "topk_ids is on meta"),
    ]:
        with pytest.raises(error, match=f"^Experts: .*{message}"):
            layer(*arguments)
    with pytest.raises(ValueError, match="must be positive"):
        nn.Experts(0, HIDDEN, 64)
    with pytest.raises(ValueError, match="pass trainable=False"):
        nn.Experts(COUNT, HIDDEN, 64, dtype=E4M3)


@pytest.mark.parametrize("width", [72, 128])
def test_float16_autocast(device, width):
    layer = nn.Experts(4, 128, width)
    arguments = torch.randn(9, 128), torch.randint(4, (9, 2)), torch.rand(9, 2)
    with torch.autocast(device, torch.float16):
        y = layer(*arguments)
    expected = layer(*arguments)
    assert y.dtype == torch.float16
    assert_near(y, expected, 0.05)
