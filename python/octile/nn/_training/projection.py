"""One weight's part in an autograd function: its FP8 forms, and its gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

import octile
from octile.nn._training.extras import Extras
from octile.nn._training.main_grad import MainGrad
from octile.nn._training.operands import Pair, with_quantizers_pitch
from octile.nn._weights.format import WEIGHT_BLOCK

OptionalPair = Pair | tuple[None, None]


class Projection(NamedTuple):
    """An autograd function takes the fields one by one. Only the first two have gradients."""

    weight: Tensor
    """e4m3 with `scales`, or else a master weight. That is quantized on every call, so that it is
    never stale, unless `extras` have it in FP8."""
    bias: Tensor | None
    scales: Tensor | None
    power_of_two: bool
    extras: Extras | None

    def is_constant(self) -> bool:
        """Whether no kernel can be writing the weight's FP8 form."""
        return self.scales is not None

    def wants_bf16_gradient(self) -> bool:
        return self.extras is not None and self.extras.bf16_gradient

    def operands(self, with_transpose: bool) -> tuple[Pair, OptionalPair]:
        weight, _, scales, rule, extras = self
        if extras is not None and extras.operands is not None:
            return extras.operands if with_transpose else (extras.operands[0], (None, None))
        if scales is not None:
            return (weight, scales), (weight.mT, scales.mT) if with_transpose else (None, None)
        if with_transpose:
            return octile.quantize_with_transpose(weight, WEIGHT_BLOCK, power_of_two=rule)
        return octile.quantize(weight, WEIGHT_BLOCK, power_of_two=rule), (None, None)

    def for_backward(self) -> "Backward":
        weight, bias, _, rule, extras = self
        return Backward(
            rule,
            weight.dtype,
            None if bias is None else bias.dtype,
            extras is not None and extras.operands is not None,
            None if extras is None else extras.main_grad,
        )


class Backward(NamedTuple):
    """What the backward pass knows of a projection. It holds no tensor."""

    power_of_two: bool
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    had_operands: bool
    main_grad: MainGrad | None

    def transposed(self, data: Tensor, scales: Tensor) -> Pair:
        """The input gradient's operand, from the saved transpose."""
        return with_quantizers_pitch(data) if self.had_operands else data, scales

    def weight_gradient(self, grad_t: Pair, x_t: Pair, offsets: Tensor | None) -> Tensor:
        """Zeros, if it was added to `main_grad` instead."""
        total = None if self.main_grad is None else self.main_grad.target()
        dtype, adds = self.weight_dtype if total is None else None, total is not None
        if offsets is None:
            result = octile.gemm(grad_t, x_t, None, total, dtype, adds)
        else:
            result = octile.grouped_wgrad(grad_t, x_t, total, dtype, adds, offsets=offsets)
        if self.main_grad is None or total is None:
            return result
        return self.main_grad.placeholder(total, self.weight_dtype)

    def delivered(self, gradient: Tensor) -> Tensor:
        """The same, for a gradient that has been computed."""
        if self.main_grad is None or (total := self.main_grad.target()) is None:
            return gradient.to(self.weight_dtype)
        return self.main_grad.placeholder(total.add_(gradient), self.weight_dtype)
