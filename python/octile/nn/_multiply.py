"""Rows times a weight, in whatever form and order a layer holds it."""

import torch
from torch import Tensor

import octile
from octile import Quantized
from octile.nn._autograd import fp8_linear
from octile.nn._training.extras import extras_for, frozen_extras
from octile.nn._training.gathered import GatheredWeight, stand_in
from octile.nn._training.projection import Projection
from octile.nn._training.recipe import Recipe
from octile.nn._weights.format import WEIGHT_BLOCK, Format
from octile.nn._weights.shard import Fp8Shard
from octile.nn._weights.weight import Fp8Weight, has_plain_blocks


def output_dtype(x: Tensor) -> torch.dtype:
    if not torch._C._is_any_autocast_enabled():  # which is quicker to ask than the device's type
        return x.dtype
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def operand(weight: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    """e4m3 data and their scales, or a master weight and None, in the products' order.

    A master weight that was gathered in FP8 has its values in `extras_for`, not here.
    """
    if isinstance(weight, Fp8Shard):
        weight = weight.as_weight()
    if not isinstance(weight, Fp8Weight):
        return stand_in(weight) if type(weight) is GatheredWeight else format.arrange(weight), None
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "a weight that is held in FP8 only has requires_grad set, but cannot be trained; "
            "give it a master copy with octile.convert(model, trainable=True), or clear the flag"
        )
    return weight.e4m3, weight.scales


def gate_first(bias: Tensor | None, format: Format) -> Tensor | None:
    if bias is None or not format.interleaved:
        return bias
    return torch.unflatten(bias, -1, (-1, 2)).mT.flatten(-2)


def _halves(tensor: Tensor | None) -> tuple[Tensor | None, ...]:
    return (None, None) if tensor is None else tensor.chunk(2, 1)


def projections(
    weight: Tensor, format: Format, bias: Tensor | None, recipe: Recipe | None, parameter: Tensor
) -> list[Projection]:
    """One, or two where a block would straddle gate and up.

    `weight` is `parameter`, or its shard.
    """
    data, scales = operand(weight, format)
    found = (
        extras_for(parameter, format, recipe) if scales is None else frozen_extras(weight, recipe)
    )
    extras, bias, rule = found or (None, None), gate_first(bias, format), format.power_of_two
    if has_plain_blocks(data, format):
        return [Projection(data, bias, scales, rule, extras[0])]
    halves = zip(data.chunk(2, 1), _halves(bias), _halves(scales), extras, strict=True)
    return [Projection(w, b, s, rule, each) for w, b, s, each in halves]


def multiply(
    rows: Tensor,
    weight: Tensor,
    format: Format,
    bias: Tensor | None,
    offsets: Tensor | None,
    dtype: torch.dtype,
    recipe: Recipe | None,
    parameter: Tensor,
) -> Tensor:
    """The result's columns are in the model's order."""
    parts = projections(weight, format, bias, recipe, parameter)
    results = [fp8_linear(rows, each, offsets, dtype) for each in parts]
    y = results[0]
    if len(results) > 1:
        with torch.autocast(y.device.type, enabled=False):  # which for FP16 refuses BF16
            y = torch.cat(results, 1)
    return torch.unflatten(y, 1, (2, -1)).mT.flatten(1) if format.interleaved else y


def multiply_quantized(
    rows: Quantized,
    weight: Tensor,
    format: Format,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """A dense layer's product, without gradients."""
    pair, is_constant = fp8_operand(weight, format)
    return octile.gemm(rows, pair, bias, out, dtype, constant_weights=is_constant)


def fp8_operand(weight: Tensor, format: Format) -> tuple[tuple[Tensor, Tensor], bool]:
    """Also tells whether the weight was in FP8 already, so that no kernel is writing it."""
    data, scales = operand(weight, format)
    if scales is not None:
        return (data, scales), True
    if (extras := extras_for(weight, format, None)) and (operands := extras[0].operands):
        return operands[0], False
    return octile.quantize(data, WEIGHT_BLOCK, power_of_two=format.power_of_two), False
