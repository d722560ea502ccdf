"""The layer that holds a mixture's experts."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter, functional

import octile
from octile.nn._autograd import wants_gradients
from octile.nn._expert_steps import differentiable_moe
from octile.nn._gated.common import can_fuse
from octile.nn._gated.experts import fused_experts
from octile.nn._layer import Layer, master_dtype, scales_of
from octile.nn._multiply import gate_first, operand, output_dtype
from octile.nn._training.recipe import Recipe
from octile.nn._weights.distributed import is_dtensor, is_fp8
from octile.nn._weights.format import BLOCK, PLAIN_DTYPES, Format
from octile.nn._weights.matrices import Matrices
from octile.nn._weights.stored import SCALES, Stored


def _needs_derivative(tensor: Tensor | None) -> bool:
    """Forward mode counts, so that it fails in the layer's steps instead of losing the tangent."""
    return tensor is not None and (
        tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None
    )


class Experts(Layer):
    """The SwiGLU experts of a mixture, without their router, multiplied in FP8.

    `gate_up_proj` is `[num_experts, 2 * intermediate_size, hidden_size]`, with each expert's gate
    rows first, and `down_proj` is `[num_experts, hidden_size, intermediate_size]`. The output has
    autocast's dtype, or else the input's.

    Args:
        dtype: That of the weights.
        trainable: If false, the weights are `Fp8Weight`s, and the layer is one call of `octile.moe`
            unless the input or `topk_weights` needs a gradient. Its `state_dict` then has each
            expert's e4m3 matrices and 128x128 scales, in the Hugging Face layout.
        recipe: The rule for scales, and how the weights' gradients are computed.
    """

    gate_up_proj_scale_inv = scales_of("gate_up_proj")
    up_proj_scale_inv = scales_of("up_proj")
    down_proj_scale_inv = scales_of("down_proj")

    _gate: octile.Gate | None = octile.Gate(quantized_apart=True)
    """The activation, if `octile.moe` has it."""
    _stored_apart = True
    """Whether a state dict has each expert's matrices, rather than the stacks."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = True,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        if min(num_experts, hidden_size, intermediate_size) < 1:
            raise ValueError(
                f"Experts: num_experts is {num_experts}, hidden_size {hidden_size} and "
                f"intermediate_size {intermediate_size}; all must be positive"
            )
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.intermediate_size = intermediate_size

        def stack(rows: int, columns: int) -> Parameter:
            shape = num_experts, rows, columns
            return Parameter(
                torch.empty(shape, device=device, dtype=master_dtype("Experts", dtype))
            )

        self.gate_up_proj = stack(2 * intermediate_size, hidden_size)
        self.down_proj = stack(hidden_size, intermediate_size)
        self._take_over({"gate_up_proj": Format(halves=True), "down_proj": Format()})
        self._follow("Experts", recipe)
        self.reset_parameters()
        for name in () if trainable else self._formats:
            self._freeze(name)

    def reset_parameters(self) -> None:
        """Draws each matrix from the distribution that `torch.nn.Linear` uses."""
        for name, format in self._formats.items():
            weight = self._held(name)
            bound = 1 / math.sqrt(weight.shape[1 if format.transposed else 2])
            torch.nn.init.uniform_(weight, -bound, bound)

    def forward(self, input: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Returns, for each token of `input` `[T, hidden_size]`, its experts' weighted sum.

        `topk_ids` and `topk_weights` are `[T, top_k]`, and are never read on the host. An id that
        names no expert, such as -1, is dropped.
        """
        (up_name, up_format), (_, down_format) = self._formats.items()
        up, down = getattr(self, up_name), self.down_proj
        up_bias, down_bias = (getattr(self, f"{name}_bias", None) for name in self._formats)
        self._check_arguments(input, topk_ids, topk_weights, down, down_format)
        dtype = output_dtype(input)

        gate = self._gate if self._has_probed_activation() else None
        inputs = input, topk_weights, up_bias, down_bias
        needs_steps = wants_gradients() and any(map(_needs_derivative, inputs))
        if gate is not None and not needs_steps and is_fp8(up) and is_fp8(down):
            w_up, w_down = operand(up, up_format), operand(down, down_format)
            if w_up[1] is not None and w_down[1] is not None:  # or a shard is cut inside a block
                return octile.moe(
                    input, w_up, w_down, topk_ids, topk_weights, gate=gate,
                    gate_up_bias=gate_first(up_bias, up_format), down_bias=down_bias,
                    out_dtype=dtype, power_of_two=up_format.power_of_two, constant_weights=True,
                )  # fmt: skip

        if gate is not None and down.shape[1 if down_format.transposed else 2] % BLOCK == 0:
            first = self._projection(up_name, up, up_bias)
            second = self._projection("down_proj", down, down_bias)
            if first is not None and second is not None and can_fuse([first], second):
                return fused_experts(input, topk_ids, topk_weights, first, second, gate, dtype)

        def run_experts(rows: Tensor, offsets: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
            hidden = self._activate(self._multiply(up_name, up, rows, up_bias, offsets, dtype))
            outputs = self._multiply("down_proj", down, hidden, down_bias, offsets, dtype)
            return self._finish(outputs, ids)

        return differentiable_moe(input, topk_ids, topk_weights, len(down), run_experts, dtype)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, trainable={self.trainable}"
        )

    def _has_probed_activation(self) -> bool:
        """Whether `_gate` still stands for `_activate`."""
        return True

    def _activate(self, sums: Tensor) -> Tensor:
        gate, up = sums.chunk(2, 1)
        return functional.silu(gate) * up

    def _finish(self, outputs: Tensor, ids: Tensor) -> Tensor:
        return outputs

    def _check_arguments(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, down: Tensor, format: Format
    ) -> None:
        if is_dtensor(down):
            raise TypeError(
                "Experts: the weights are DTensors; call the module that fully_shard was applied to"
            )
        device, hidden = down.device, down.shape[2 if format.transposed else 1]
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
            if value.device != device:
                raise ValueError(
                    f"Experts: {name} is on {value.device} but the weights are on {device}; "
                    "move one"
                )
        if x.ndim != 2 or x.shape[1] != hidden:
            raise ValueError(
                f"Experts: input has shape {list(x.shape)}; it must be [tokens, {hidden}]"
            )
        if topk_ids.ndim != 2 or len(topk_ids) != len(x) or topk_weights.shape != topk_ids.shape:
            raise ValueError(
                f"Experts: topk_ids has shape {list(topk_ids.shape)} and topk_weights "
                f"{list(topk_weights.shape)}; both must be [{len(x)}, top_k]"
            )

    # State dicts

    def _matrices(self, prefix: str, name: str) -> Matrices:
        return Matrices(prefix, name, self._held(name), self._formats[name])

    def _entries(self, prefix: str, name: str, weight: Tensor) -> dict[str, Tensor]:
        # A process has only some of a sharded stack's matrices, and a DTensor cannot say so.
        if self._stored_apart and not is_dtensor(weight):
            return self._matrices(prefix, name).entries(self._scales_dtype)
        return super()._entries(prefix, name, weight)

    def _keys(self, prefix: str, name: str) -> list[str]:
        apart = self._matrices(prefix, name).keys
        return [*super()._keys(prefix, name), *apart, *(key + SCALES for key in apart)]

    def _read(
        self, call: str, tensors: Mapping[str, Tensor], prefix: str, name: str
    ) -> Stored | None:
        found = self._matrices(prefix, name).read(call, tensors)
        return super()._read(call, tensors, prefix, name) if found is None else found

    def __getattr__(self, name: str) -> Any:
        """torch.distributed.checkpoint follows each key of a state dict as a path of attributes."""
        if not name.isdigit():
            return super().__getattr__(name)
        stacks = (self._matrices("", stack) for stack in self._formats if is_fp8(self._held(stack)))
        return SimpleNamespace(**{k: v for stack in stacks for k, v in stack.of(int(name)).items()})
