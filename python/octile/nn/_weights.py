"""How a layer holds, moves and loads its weight: as a master copy, or in FP8 alone."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

import octile
from octile._ops.quantize import scales_shape
from octile.nn._autograd import WEIGHT_BLOCK

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALES = "weight_scale_inv"


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    if weight.is_meta:
        shape = scales_shape(weight.shape, WEIGHT_BLOCK)
        scales = weight.new_empty(shape, dtype=torch.float32)
        return weight.new_empty(weight.shape, dtype=E4M3), scales
    return octile.quantize(weight.detach(), WEIGHT_BLOCK)


def stored_scales(scales: Tensor) -> Tensor:
    """Checkpoints hold scales as FP32, BF16, e8m0, or e8m0's bytes. No value changes here."""
    return scales.view(E8M0) if scales.dtype in (torch.uint8, E8M0) else scales.float()


def master_dtype(call: str, dtype: torch.dtype | None) -> torch.dtype:
    dtype = dtype or torch.get_default_dtype()
    if dtype not in PLAIN_DTYPES:
        raise ValueError(
            f"{call}: dtype is {dtype}; it must be bfloat16, float16 or float32 "
            "(for FP8 weights alone, pass trainable=False)"
        )
    return dtype


def as_bits(tensor: Tensor) -> Tensor:
    """FP8 data or scales as integers, which every operation takes and no cast to floats touches."""
    return tensor.view(torch.int32 if tensor.itemsize == 4 else torch.uint8)


def keeping_bits(
    fn: Callable[[Tensor], Tensor], held: Callable[[], Iterable[Tensor | None]]
) -> Callable[[Tensor], Tensor]:
    """Lets `.to()`, `.half()` and their kin move the `held` tensors, but not cast them."""

    def move(tensor: Tensor) -> Tensor:
        if not any(tensor is other for other in held()):
            return fn(tensor)
        bits = as_bits(tensor)
        moved = fn(bits)
        if moved is bits or moved.dtype != bits.dtype:  # `.type()` casts even integers
            return tensor.to(moved.device)
        return moved.view(tensor.dtype)

    return move


def check_stored(call: str, key: str, weight: Tensor, scales: Tensor | None) -> None:
    """A weight comes either as e4m3 with scales, or in a plain type without."""
    problem = f"{call}: {key} has dtype {weight.dtype}"
    scales_name = f"{key.rpartition('.')[2]}_scale_inv"
    if weight.dtype != E4M3:
        if scales is not None or weight.dtype not in PLAIN_DTYPES:
            raise ValueError(
                f"{problem}; it must be float8_e4m3fn with {scales_name}, "
                "or bfloat16, float16 or float32 without"
            )
    elif scales is None:
        raise ValueError(f"{problem} but no {scales_name} comes with it; load the two together")


def check_block_scales(call: str, key: str, weight: Tensor, scales: Tensor | None) -> None:
    expected = scales_shape(weight.shape, WEIGHT_BLOCK)
    if scales is not None and list(scales.shape) != expected:
        raise ValueError(
            f"{call}: {key} has dtype {weight.dtype} and scales of shape {list(scales.shape)}; "
            f"they must be {expected}, one for each 128x128 block"
        )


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
        dtype = master_dtype(type(self).__name__, dtype)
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
        if not self.trainable:
            fn = keeping_bits(fn, lambda: (self.weight, self.weight_scale_inv))
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes either form of weight. `state_dict` is torch's own copy, and may be edited."""
        weight_key, scales_key = prefix + "weight", prefix + SCALES
        weight, scales = state_dict.get(weight_key), state_dict.get(scales_key)
        if scales is not None:
            scales = state_dict[scales_key] = stored_scales(scales)
        if weight is not None:
            check_stored("load_state_dict", weight_key, weight, scales)
            check_block_scales("load_state_dict", weight_key, weight, scales)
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
