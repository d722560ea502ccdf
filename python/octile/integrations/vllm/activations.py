"""Fuses an activation with the next layer's quantization, in the models that ask vLLM for that.

This works without compilation. fusion.py finds the same in other models' graphs.
"""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.activation import GeluAndMul, ReLUSquaredActivation, SiluAndMul
from vllm.model_executor.layers.fusion.fused_act_quant import (
    _FUSED_ACT_QUANT,
    _FUSED_ACT_QUANT_SUPPORT,
)
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

from octile.integrations import _ops

_ACTIVATIONS = {SiluAndMul: "silu", GeluAndMul: "gelu_tanh", ReLUSquaredActivation: "relu2"}


def _is_octiles(x: Tensor, linear: Any) -> bool:
    return hasattr(linear, "octile_power_of_two") and x.ndim <= 3


def _register(kind: type, activation: str) -> None:
    key = kind, kFp8Dynamic128Sym
    engine_produces, engine_supports = _FUSED_ACT_QUANT.get(key), _FUSED_ACT_QUANT_SUPPORT.get(key)

    def supports(module: Any, x: Tensor, linear: Any) -> bool:
        if _is_octiles(x, linear):
            return activation != "gelu_tanh" or module.approximate == "tanh"
        if engine_produces is None:
            return False
        return engine_supports is None or bool(engine_supports(module, x, linear))

    def produce(x: Tensor, linear: Any) -> Any:
        if not _is_octiles(x, linear):
            return engine_produces(x, linear)
        data, scales = _ops.gate_quantize(x, activation, linear.octile_power_of_two)
        return QuantizedActivation(data, scales, x.dtype, data.shape, kFp8Dynamic128Sym)

    _FUSED_ACT_QUANT[key], _FUSED_ACT_QUANT_SUPPORT[key] = produce, supports


def install() -> None:
    for kind, activation in _ACTIVATIONS.items():
        _register(kind, activation)
