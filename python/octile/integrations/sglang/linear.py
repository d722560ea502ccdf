"""Block-FP8 linear layers."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from octile.integrations import _ops
from octile.integrations.sglang.formats import OTHER_FORMAT, is_quantized, is_weight

# SGLang's choices on a Hopper, with and without DeepGEMM.
_DEFAULTS = ("deepgemm_w8a8_block_fp8_linear_with_fallback", "triton_w8a8_block_fp8_linear")


def _refusal(weight: Tensor, scales: Tensor | None, block: list[int]) -> str | None:
    if not fp8_utils.get_fp8_gemm_runner_backend().is_auto():
        return "--fp8-gemm-backend is set"
    return None if weight.ndim == 2 and is_weight(weight, scales, block) else OTHER_FORMAT


def refusal_of(layer: Any, method: Any) -> str | None:
    scales = getattr(layer, "weight_scale_inv", getattr(layer, "weight_scale", None))
    function = getattr(method, "w8a8_block_fp8_linear", None)
    is_wrapped = getattr(getattr(function, "func", function), "__name__", None) in _DEFAULTS
    refusal = _refusal(layer.weight, scales, method.weight_block_size)
    return refusal or (None if is_wrapped else "it has a kernel for this GPU")


def _multiply(
    input: Tensor,
    weight: Tensor,
    block_size: list[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    act_scale_ue8m0: bool = False,
    weight_bf16: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor | None:
    if _refusal(weight, weight_scale, block_size):
        return None
    rows = input.reshape(-1, input.shape[-1])
    if input_scale is not None and not is_quantized(rows, input_scale, 1):
        return None
    dtype = input.dtype if input_scale is None else torch.bfloat16
    options = bool(act_scale_ue8m0), is_batch_invariant_mode_enabled(), dtype
    y: Tensor = _ops.linear(rows, input_scale, weight, weight_scale, bias, *options)
    y = y.view(*input.shape[:-1], weight.shape[0])
    return y if output is None else output.copy_(y)


def _around(engines: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    y = _multiply(*args, **kwargs)
    return engines(*args, **kwargs) if y is None else y


def install() -> None:
    for name in _DEFAULTS:
        HookRegistry.register(f"{fp8_utils.__name__}.{name}", _around, HookType.AROUND)
    HookRegistry.apply_hooks()
