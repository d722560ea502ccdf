"""Block-FP8 linear layers."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels.linear import (
    _POSSIBLE_FP8_BLOCK_KERNELS,
    choose_scaled_mm_linear_kernel,
)
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel, FP8BlockParams
from vllm.model_executor.layers.fusion.quant_activation import as_quantized_activation
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)
from vllm.platforms import PlatformEnum

from octile._operands import BLOCK
from octile.integrations import _ops
from octile.integrations._device import device_refusal
from octile.integrations._ledger import LINEAR
from octile.integrations.vllm import compilation, transfers
from octile.integrations.vllm.settings import chosen_by, ledger, wants_powers_of_two

_KERNELS = _POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA]


def _refusal(config: Any) -> str | None:
    keys = config.weight_quant_key, config.activation_quant_key
    if keys != (kFp8Static128BlockSym, kFp8Dynamic128Sym):
        return "not e4m3 in 128x128 blocks"
    chosen = chosen_by("VLLM_USE_DEEP_GEMM", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER")
    return chosen or transfers.sharing_refusal()


def _verdict(refusal: str | None) -> tuple[bool, str | None]:
    if refusal:
        ledger.leave(LINEAR, refusal)
    return refusal is None, refusal


class OctileLinearKernel(Fp8BlockLinearKernel):  # type: ignore[misc]
    """Reads the weights and their scales as the checkpoint has them."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._power_of_two = config.activation_scale_ue8m0 or wants_powers_of_two()
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._engine_kernel: Any = None
        ledger.take(LINEAR)
        compilation.enable()

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return _verdict(device_refusal())

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return _verdict(_refusal(config))

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def input_quant_key(self) -> Any:
        # vLLM's own fused kernels, which may feed this layer, write only whole blocks.
        return kFp8Dynamic128Sym if self.config.weight_shape[1] % BLOCK == 0 else None

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, "is_bmm", False):
            self._hand_back().process_weights_after_loading(layer)
        else:
            super().process_weights_after_loading(layer)
            layer.octile_power_of_two = self._power_of_two  # for activations.py

    def _hand_back(self) -> Any:
        """For weights that the model itself multiplies, in the layout of vLLM's own kernel."""
        if self._engine_kernel is None:
            others = {PlatformEnum.CUDA: [each for each in _KERNELS if each is not type(self)]}
            kind = choose_scaled_mm_linear_kernel(
                self.config, others, quantization="fp8_block_w8a8"
            )
            self._engine_kernel = kind(self.config)
            ledger.take(LINEAR, -1)
            ledger.leave(LINEAR, "grouped by head")
        return self._engine_kernel

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None, **kwargs: Any) -> Any:
        if self._engine_kernel is not None:
            return self._engine_kernel.apply_weights(layer, x, bias, **kwargs)
        weights = FP8BlockParams.from_layer(layer)
        quantized = as_quantized_activation(x, kFp8Dynamic128Sym)
        if quantized is None:
            shape, rows, row_scales = x.shape, torch.atleast_2d(x), None
        else:
            flat = quantized.flatten()
            shape, rows, row_scales = quantized.orig_shape, flat.data, flat.scale
        y = self._multiply(rows, row_scales, weights.weight, weights.block_scale, bias)
        # A needless view would hide the product from the fusion pass.
        return y if y.ndim == len(shape) else y.view(*shape[:-1], y.shape[-1])

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Any:
        return self._multiply(A, As, B, Bs, None)

    def _multiply(self, *tensors: Tensor | None) -> Any:
        options = self._power_of_two, self._batch_invariant, self.config.out_dtype
        return _ops.linear(*tensors, *options)


def install() -> None:
    # `register_linear_kernel` would put it last, where it is never reached. vLLM itself takes it
    # out of the list when `--linear-backend` names another.
    _KERNELS.insert(0, OctileLinearKernel)
