"""vLLM's linear layers, with the plugin."""

from unittest import mock

import pytest
import torch

import checkpoints
from checkpoints import ROUNDING_ERROR, matrix, same_bits, tokens
from vllm_support import FP8, Loaded, configure

# isort: split
from vllm.model_executor.kernels.linear import CutlassFp8BlockLinearKernel
from vllm.model_executor.layers import activation, linear
from vllm.model_executor.layers.fusion.fused_act_quant import maybe_fused_act_quant

import octile
import oracle
from octile._runtime.native import Gpu
from octile.integrations import _device
from support import assert_near

COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "strategy": "block", "block_structure": [128, 128]},
            "input_activations": {
                "type": "float", "strategy": "group", "group_size": 128, "dynamic": True,
            },
        }
    },
}  # fmt: skip


def load(weight, bias=None, config=None, kind=linear.ReplicatedLinear, place=(0, 1), **marks):
    config = config or configure()

    def build():
        rows, columns = weight[0].shape
        layer = kind(
            columns, rows, bias=bias is not None, quant_config=config.quant_config,
            prefix="proj", return_bias=False,
        )  # fmt: skip
        values = {"weight": weight[0], "weight_scale": weight[1], "bias": bias}
        for name, parameter in layer.named_parameters():
            parameter.weight_loader(parameter, values[name.removesuffix("_inv")])
        vars(layer).update(marks)
        return layer

    return Loaded(build, config, *place)


def is_octiles(loaded):
    method = getattr(loaded.module, "scheme", loaded.module.quant_method)
    return type(method.fp8_linear).__name__ == "OctileLinearKernel"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("rows", "columns"), [(256, 384), (576, 256), (128, 336)])
def test_a_layer_multiplies_by_the_checkpoints_bits(rows, columns, dtype):
    weight, bias = matrix(rows, columns), tokens(rows, dtype=getattr(torch, dtype))
    layer = load(weight, bias, configure(dtype=dtype))
    assert layer.log == [f"Octile {octile.__version__} serves linear layers: 1."]
    assert same_bits(layer.module.weight, weight[0])
    assert same_bits(layer.module.weight_scale_inv, weight[1])
    for leading in [(), (1,), (37,), (2, 5)]:
        x = tokens(*leading, columns, dtype=bias.dtype)
        y = layer(x)
        assert y.dtype == x.dtype
        assert_near(y, checkpoints.linear(x, weight, bias), ROUNDING_ERROR)
    assert layer(x[0, :0]).shape == (0, rows)


def test_compressed_tensors_checkpoints():
    weight, x = matrix(256, 256), tokens(5, 256)
    layer = load(weight, config=configure(quantization=COMPRESSED))
    assert is_octiles(layer)
    assert_near(layer(x), checkpoints.linear(x, weight), ROUNDING_ERROR)


def test_e8m0_scales_eagerly_and_compiled():
    (data, scales), x, config = matrix(256, 256), tokens(5, 256), configure()
    weight, config.quant_config.is_scale_e8m0 = (data, scales.to(torch.float8_e8m0fnu)), True
    layer = load(weight, config=config)
    assert same_bits(layer.module.weight_scale_inv, weight[1])
    eager = layer(x)
    assert_near(eager, checkpoints.linear(x, weight), ROUNDING_ERROR)
    layer.module = torch.compile(layer.module, fullgraph=True)
    assert torch.equal(layer(x), eager)


def test_a_model_trained_with_powers_of_two_gets_them():
    weight, x = matrix(256, 256), tokens(5, 256)
    layer = load(weight, config=configure(quantization=FP8 | {"scale_fmt": "ue8m0"}))
    assert_near(layer(x), checkpoints.linear(x, weight, power_of_two=True), ROUNDING_ERROR)


def test_tensor_parallel_ranks_make_up_the_layer():
    weight, bias, x = matrix(512, 512), tokens(512), tokens(5, 512)
    columns, sums = [], []
    for rank, part in enumerate(x.chunk(4, -1)):
        columns.append(load(weight, bias, None, linear.ColumnParallelLinear, (rank, 4))(x))
        sums.append(load(weight, bias, None, linear.RowParallelLinear, (rank, 4))(part).double())
    expected = checkpoints.linear(x, weight, bias)
    assert_near(torch.cat(columns, -1), expected, ROUNDING_ERROR)
    assert_near(sum(sums), expected, ROUNDING_ERROR)


@pytest.mark.parametrize("is_invariant", [False, True])
def test_batch_invariant_mode(monkeypatch, is_invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(is_invariant)))
    layer, x = load(matrix(128, 8192)), tokens(200, 8192)
    with mock.patch.object(octile, "gemm", wraps=octile.gemm) as gemm:
        alone, among_others = layer(x[:1]), layer(x)[:1]
    assert {call.kwargs["batch_invariant"] for call in gemm.call_args_list} == {is_invariant}
    assert torch.equal(alone, among_others) or not is_invariant


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (activation.SiluAndMul, "silu"),
        (lambda: activation.GeluAndMul("tanh"), "gelu_tanh"),
        (activation.ReLUSquaredActivation, "relu2"),
    ],
)
def test_an_activation_is_fused_where_the_model_asks(make, name):
    weight, x = matrix(128, 256), tokens(2, 5, 256 if name == "relu2" else 512)
    layer = load(weight)
    hidden = maybe_fused_act_quant(Loaded(make).module, x, layer.module)
    expected = octile.gate_quantize(x, octile.Gate(activation=name))
    assert same_bits(hidden.data, expected.data)
    assert_near(layer(hidden), oracle.product(expected, weight), ROUNDING_ERROR)


def test_exact_gelu_is_not_taken_for_its_tanh_form():
    gelu, x = Loaded(activation.GeluAndMul).module, tokens(5, 512)
    with mock.patch.object(gelu, "forward", return_value="vLLM's"):
        assert maybe_fused_act_quant(gelu, x, load(matrix(128, 256)).module) == "vLLM's"


def test_vllms_layers_keep_its_fused_activation():
    layer = load(matrix(128, 256), config=configure(linear_backend="cutlass"))
    silu = Loaded(activation.SiluAndMul).module
    with mock.patch.object(torch.ops._C, "silu_and_mul_per_block_quant") as kernel:
        maybe_fused_act_quant(silu, tokens(5, 512), layer.module)
    kernel.assert_called_once()


def selected(config):
    """Stops before the weights are processed, which vLLM's own kernels may do on the GPU."""
    built = []

    def build():
        built.append(
            linear.ReplicatedLinear(256, 256, quant_config=config.quant_config, prefix="a")
        )
        return torch.nn.Module()

    loaded = Loaded(build, config)
    return type(getattr(built[0].quant_method, "fp8_linear", None)).__name__, loaded.log


def test_a_back_end_chosen_by_flag_stays():
    kernel, [line] = selected(configure(linear_backend="triton"))
    assert kernel == "TritonFp8BlockLinearKernel"
    assert line.endswith("vLLM keeps linear layers (--linear-backend is triton).")


@pytest.mark.parametrize("quantization", [None, FP8 | {"weight_block_size": None}])
def test_other_models_hear_nothing_of_octile(quantization):
    kernel, log = selected(configure(quantization=quantization))
    assert ("Octile" in kernel, log) == (False, [])


def assert_left(config, reason):
    kernel, [line] = selected(config)
    assert "Octile" not in kernel
    assert "serves nothing. vLLM keeps linear layers" in line
    assert reason in line


def test_other_blocks_stay():
    assert_left(configure(quantization=FP8 | {"weight_block_size": [64, 64]}), "128x128")


@pytest.mark.parametrize(
    ("gpus", "reason"), [([], "no GPU with a driver"), ([Gpu("A100", "8.0", 108, False)], "A100")]
)
def test_other_gpus_stay(monkeypatch, gpus, reason):
    monkeypatch.setattr(_device, "_gpus", lambda: gpus)
    assert_left(configure(), reason)


def test_deep_gemm_stays_if_it_is_asked_for_but_not_if_it_is_turned_off(monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    assert_left(configure(), "VLLM_USE_DEEP_GEMM is set")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    assert selected(configure())[0] == "OctileLinearKernel"


def test_weights_that_the_model_multiplies_itself_go_to_vllms_kernel():
    steps = {"process_weights_after_loading": mock.DEFAULT, "apply_weights": mock.DEFAULT}
    with mock.patch.multiple(CutlassFp8BlockLinearKernel, **steps) as kernel:
        layer = load(matrix(256, 256), is_bmm=True, bmm_batch_size=2)
        assert layer(tokens(1, 256)) is kernel["apply_weights"].return_value
    kernel["process_weights_after_loading"].assert_called_once_with(layer.module)
    assert "serves nothing. vLLM keeps linear layers (grouped by head)" in layer.log[0]
