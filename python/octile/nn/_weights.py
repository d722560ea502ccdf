"""How a layer holds, moves and loads its weight: as a master copy, or in FP8 alone."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

import octile
from octile._quantize import scales_shape
from octile.nn._autograd import WEIGHT_BLOCK

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALES = "weight_scale_inv"


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    if weight.is_meta:
        shape = scales_shape("quantize", weight.shape, WEIGHT_BLOCK)
        scales = weight.new_empty(shape, dtype=torch.float32)
        return weight.new_empty(weight.shape, dtype=E4M3), scales
    return octile.quantize(weight.detach(), WEIGHT_BLOCK)


def _stored_scales(scales: Tensor) -> Tensor:
    """Checkpoints hold scales as FP32, BF16, e8m0, or e8m0's bytes. No value changes here."""
    return scales.view(E8M0) if scales.dtype in (torch.uint8, E8M0) else scales.float()


class WeightedLayer(torch.nn.Module):
    """A weight `[..., out_features, in_features]` and an optional bias."""

    in_features: int
    out_features: int
    weight: Tensor
    weight_scale_inv: Tensor | None
    bias: Parameter | None

    def __init__(
        self,
        shape: tuple[int, ...],
        bias: bool,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
        trainable: bool,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.get_default_dtype()
        if dtype not in PLAIN_DTYPES:
            raise ValueError(
                f"{type(self).__name__}: dtype is {dtype}; it must be bfloat16, float16 or float32 "
                "(for FP8 weights alone, pass trainable=False)"
            )
        self.out_features, self.in_features = shape[-2:]
        self.weight = Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_buffer(SCALES, None)
        self.register_parameter(
            "bias", Parameter(torch.empty(shape[:-1], device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()
        if not trainable:
            self._hold_fp8(*quantize_weight(self.weight))

    @property
    def trainable(self) -> bool:
        """Whether the layer has a master weight. Otherwise it holds FP8 weights only."""
        return self.weight_scale_inv is None

    def reset_parameters(self) -> None:
        """Draws weight and bias from the distribution that `torch.nn.Linear` uses."""
        bound = 1 / math.sqrt(max(self.in_features, 1))
        if self.trainable:
            torch.nn.init.uniform_(self.weight, -bound, bound)
        else:
            master = torch.empty_like(self.weight, dtype=torch.float32)
            self._hold_fp8(*quantize_weight(master.uniform_(-bound, bound)))
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, trainable={self.trainable}"
        )

    def _hold_fp8(self, data: Tensor, scales: Tensor) -> None:
        # Buffers, so that optimizers and `requires_grad_` pass them by.
        del self.weight
        self.register_buffer("weight", data)
        self.weight_scale_inv = scales

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets `.to()`, `.half()` and their kin move FP8 weights and scales, but not cast them."""

        def keep_bits(tensor: Tensor) -> Tensor:
            if tensor is not self.weight and tensor is not self.weight_scale_inv:
                return fn(tensor)
            bits = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.uint8)
            moved = fn(bits)
            if moved is bits or moved.dtype != bits.dtype:  # `.type()` casts even integers
                return tensor.to(moved.device)
            return moved.view(tensor.dtype)

        return super()._apply(fn if self.trainable else keep_bits, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes either form of weight. `state_dict` is torch's own copy, and may be edited."""
        weight_key, scales_key = prefix + "weight", prefix + SCALES
        weight, scales = state_dict.get(weight_key), state_dict.get(scales_key)
        if scales is not None:
            scales = state_dict[scales_key] = _stored_scales(scales)
        if weight is not None:
            self._check_stored(weight_key, weight, scales)
            if self.trainable and scales is not None:
                del state_dict[scales_key]
                master = octile.dequantize((weight, scales), out_dtype=self.weight.dtype)
                state_dict[weight_key] = master
            elif not self.trainable and weight.dtype != E4M3:
                state_dict[weight_key], scales = quantize_weight(weight)
                state_dict[scales_key] = scales
        held = self.weight_scale_inv
        if held is not None and scales is not None and held.dtype != scales.dtype:
            self.weight_scale_inv = torch.empty_like(held, dtype=scales.dtype)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_stored(self, key: str, weight: Tensor, scales: Tensor | None) -> None:
        problem = f"load_state_dict: {key} has dtype {weight.dtype}"
        if weight.dtype != E4M3:
            if scales is not None or weight.dtype not in PLAIN_DTYPES:
                raise ValueError(
                    f"{problem}; it must be float8_e4m3fn with {SCALES}, "
                    "or bfloat16, float16 or float32 without"
                )
        elif scales is None:
            raise ValueError(f"{problem} but no {SCALES} comes with it; load the two together")
        elif list(scales.shape) != (
            expected := scales_shape("load_state_dict", weight.shape, WEIGHT_BLOCK)
        ):
            raise ValueError(
                f"{problem} and scales of shape {list(scales.shape)}; they must be "
                f"{expected}, one for each 128x128 block"
            )
