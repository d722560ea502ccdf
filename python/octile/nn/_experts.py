"""The layer that holds a mixture's experts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

import octile
from octile.nn._autograd import output_dtype
from octile.nn._expert_steps import differentiable_moe
from octile.nn._expert_weights import Stack, stacks
from octile.nn._weights import E4M3, PLAIN_DTYPES, keeping_bits, master_dtype, stored_scales

_LOAD = "load_state_dict"


def _needs_derivative(tensor: Tensor) -> bool:
    """Forward mode counts, so that it fails in the layer's steps instead of losing the tangent."""
    return torch.is_grad_enabled() and (
        tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None
    )


class Experts(torch.nn.Module):
    """The SwiGLU experts of a mixture, without their router, multiplied in FP8.

    `gate_up_proj` is `[num_experts, 2 * intermediate_size, hidden_size]`, with each expert's gate
    rows first, and `down_proj` is `[num_experts, hidden_size, intermediate_size]`. The output has
    autocast's dtype, or else the input's.

    Args:
        dtype: That of the master weights.
        trainable: If false, there are no master weights, and the layer is one call of `octile.moe`
            unless the input or `topk_weights` needs a gradient. Its `state_dict` then has each
            expert's e4m3 matrices and 128x128 scales, in the Hugging Face layout.
    """

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_scale_inv: Tensor | None
    down_proj_scale_inv: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        dtype = master_dtype("Experts", dtype)
        if min(num_experts, hidden_size, intermediate_size) < 1:
            raise ValueError(
                f"Experts: num_experts is {num_experts}, hidden_size {hidden_size} and "
                f"intermediate_size {intermediate_size}; all must be positive"
            )
        for stack in stacks(num_experts, hidden_size, intermediate_size):
            master = torch.empty(stack.shape, device=device, dtype=dtype)
            self.register_parameter(stack.name, Parameter(master))
        self._take_master_weights()
        self.reset_parameters()
        if not trainable:
            self._drop_master_weights()

    @property
    def trainable(self) -> bool:
        """Whether the layer has master weights. Otherwise it holds FP8 weights only."""
        return self.down_proj_scale_inv is None

    def reset_parameters(self) -> None:
        """Draws each matrix from the distribution that `torch.nn.Linear` uses."""
        for stack in self._stacks():
            weight, bound = getattr(self, stack.name), 1 / math.sqrt(stack.columns)
            if self.trainable:
                torch.nn.init.uniform_(weight, -bound, bound)
            else:
                master = torch.empty_like(weight, dtype=torch.float32)
                self._hold_fp8(stack, *stack.quantize(master.uniform_(-bound, bound)))

    def forward(self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Returns, for each token of `input` `[T, hidden_size]`, its experts' weighted sum.

        `topk_ids` and `topk_weights` are `[T, top_k]`, and are never read on the host. An id that
        names no expert, such as -1, is dropped.
        """
        self._check_arguments(input, topk_ids, topk_weights)
        gate_up, scales = self.gate_up_proj, self.gate_up_proj_scale_inv
        down = self.down_proj, self.down_proj_scale_inv
        if scales is not None:
            if not (_needs_derivative(input) or _needs_derivative(topk_weights)):
                return octile.moe(
                    input, (gate_up, scales), down, topk_ids, topk_weights,
                    out_dtype=output_dtype(input), constant_weights=True,
                )  # fmt: skip
            blocks = self._stacks()[0].block_scales(scales)
            scales = blocks.reshape(self.num_experts, -1, blocks.shape[2])
        return differentiable_moe(input, (gate_up, scales), down, topk_ids, topk_weights)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, trainable={self.trainable}"
        )

    def _check_arguments(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
        for name, value, dtypes in (
            ("input", x, PLAIN_DTYPES),
            ("topk_ids", topk_ids, (torch.int32, torch.int64)),
            ("topk_weights", topk_weights, PLAIN_DTYPES),
        ):
            if not isinstance(value, Tensor):
                raise TypeError(f"Experts: {name} is a {type(value).__name__}; it must be a tensor")
            if value.dtype not in dtypes:
                raise ValueError(
                    f"Experts: {name} has dtype {value.dtype}; cast it to one of {dtypes}"
                )
            if value.device != self.down_proj.device:
                raise ValueError(
                    f"Experts: {name} is on {value.device} but the weights are on "
                    f"{self.down_proj.device}; move one"
                )
        if x.ndim != 2 or x.shape[1] != self.hidden_size:
            raise ValueError(
                f"Experts: input has shape {list(x.shape)}; it must be [tokens, {self.hidden_size}]"
            )
        if topk_ids.ndim != 2 or len(topk_ids) != len(x) or topk_weights.shape != topk_ids.shape:
            raise ValueError(
                f"Experts: topk_ids has shape {list(topk_ids.shape)} and topk_weights "
                f"{list(topk_weights.shape)}; both must be [{len(x)}, top_k]"
            )

    def _stacks(self) -> tuple[Stack, Stack]:
        return stacks(self.num_experts, self.hidden_size, self.intermediate_size)

    def _take_master_weights(self) -> None:
        """Completes a module that has just the two parameters."""
        self.num_experts, self.hidden_size, self.intermediate_size = self.down_proj.shape
        for stack in self._stacks():
            self.register_buffer(stack.scales_name, None)

    def _drop_master_weights(self) -> None:
        for stack in self._stacks():
            self._hold_fp8(stack, *stack.quantize(getattr(self, stack.name)))

    def _hold_fp8(self, stack: Stack, data: Tensor, scales: Tensor) -> None:
        # Buffers, so that optimizers and `requires_grad_` pass them by.
        delattr(self, stack.name)
        self.register_buffer(stack.name, data)
        setattr(self, stack.scales_name, scales)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not self.trainable:
            fn = keeping_bits(fn, lambda: self.buffers(recurse=False))
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        if not self.trainable:
            for stack in self._stacks():
                held = (destination.pop(prefix + name) for name in (stack.name, stack.scales_name))
                destination.update(stack.split(prefix, *held))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes any form of the weights. `state_dict` is torch's own copy, and may be edited."""
        for stack in self._stacks():
            stack.gather(_LOAD, state_dict, prefix)
            if prefix + stack.name in state_dict:
                self._bring_to_own_form(stack, state_dict, prefix)
        for stack in self._stacks():
            held = getattr(self, stack.scales_name)
            scales = state_dict.get(prefix + stack.scales_name)
            if held is not None and scales is not None and held.dtype != scales.dtype:
                setattr(self, stack.scales_name, torch.empty_like(held, dtype=scales.dtype))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _bring_to_own_form(self, stack: Stack, state_dict: dict[str, Any], prefix: str) -> None:
        key, scales_key = prefix + stack.name, prefix + stack.scales_name
        weight, scales = state_dict[key], state_dict.pop(scales_key, None)
        stack.check(_LOAD, key, weight, scales)
        if weight.dtype != E4M3:
            if not self.trainable:
                state_dict[key], state_dict[scales_key] = stack.quantize(weight)
        elif self.trainable:
            dtype = getattr(self, stack.name).dtype
            state_dict[key] = stack.dequantize(weight, stored_scales(scales), dtype)
        else:
            state_dict[scales_key] = stored_scales(scales)
