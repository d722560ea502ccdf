"""Decides on each call whether a module may take its fused path, and runs that path."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as torch_module

import octile
from octile import Gate, Quantized
from octile._ops.gemm import activated_columns
from octile._runtime.visibility import is_compiling, is_plain
from octile.nn._fusion.gated import GatedMlp
from octile.nn._fusion.sharing import Sharing
from octile.nn._fusion.trial import is_bare
from octile.nn._gated.common import can_fuse
from octile.nn._gated.dense import fused_mlp
from octile.nn._linear import Dense
from octile.nn._multiply import fp8_operand, multiply_quantized, output_dtype
from octile.nn._training.gathered import GatheredWeight
from octile.nn._training.projection import Projection
from octile.nn._weights.format import PLAIN_DTYPES, Format
from octile.nn._weights.weight import Fp8Weight


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_plain_call(x: object) -> bool:
    if type(x) is not Tensor or x.ndim not in (2, 3) or has_global_hooks():
        return False
    # With gradients, the compiler finds the equal quantizations itself.
    return not torch.is_grad_enabled() if is_compiling() else is_plain((x,), ignore_gradients=True)


_DENSE_FORWARD = Dense.forward


def _is_bare_layer(layer: Any) -> bool:
    """A weight that is sharded or parametrized is of another type, or is no parameter."""
    return (
        is_bare(layer)
        and type(layer).forward is _DENSE_FORWARD
        and type(layer._parameters.get("weight")) in (Fp8Weight, Parameter, GatheredWeight)
    )


def may_share(module: Module, sharing: Sharing) -> bool:
    children = module._modules
    for name in sharing.readers:
        if not _is_bare_layer(children.get(name)) and not _is_absent(module, name):
            return False
    return all(is_bare(children.get(name)) or _is_absent(module, name) for name in sharing.between)


def _is_absent(module: Module, name: str) -> bool:
    """A branch that is never taken may name a child that was never made."""
    return getattr(module, name, None) is None


def run_fused(module: Module, mlp: GatedMlp, x: Tensor) -> Tensor | None:
    """None if the module must take its own path."""
    names = *mlp.inputs, mlp.down
    if not mlp.reliance.holds_for(module) or not are_fusible(module, names, mlp.gate, x):
        return None
    # Checkpointing runs a module with and without gradients, and needs the same values from both.
    if not module.training and not torch.is_grad_enabled():
        return _run_inference(module, mlp, x)
    projections = projections_of(module, names)
    return None if projections is None else fused_mlp(x, projections, mlp.gate, output_dtype(x))


def are_fusible(module: Module, names: Sequence[str], gate: Gate, x: Tensor) -> bool:
    """`names` are the layers, with down last. What does not fit is left to their errors."""
    if x.dtype not in PLAIN_DTYPES or x.ndim == 0:
        return False
    children: Any = module._modules
    shapes = []
    for name in names:
        if not _is_bare_layer(layer := children.get(name)):
            return False
        weight, format = layer._parameters["weight"], layer._formats["weight"]
        if weight.device != x.device:
            return False
        shapes.append((weight.shape[::-1] if format.transposed else weight.shape, format))
    *inputs, ((_, width), _) = shapes
    (rows, _), first_format = inputs[0]
    if activated_columns(rows * len(inputs), gate) != width or (rows * len(inputs)) % max(width, 1):
        return False
    return all(each == ((rows, x.shape[-1]), first_format) for each in inputs)


def projections_of(module: Module, names: Sequence[str]) -> list[Projection] | None:
    """For layers that `are_fusible`. None if `fused_mlp` cannot take them."""
    layers: list[Any] = [module._modules[name] for name in names]
    found = [layer._projection("weight", layer.weight, layer.bias) for layer in layers]
    return found if can_fuse(found[:-1], found[-1]) else None


def _run_inference(module: Module, mlp: GatedMlp, x: Tensor) -> Tensor:
    *inputs, down = (_parts(module._modules[name]) for name in (*mlp.inputs, mlp.down))
    weight, format, bias = inputs[0]
    dtype, rule = output_dtype(x), down[1].power_of_two
    rows = octile.quantize(x, power_of_two=format.power_of_two)
    if len(inputs) == 1:
        pair, is_constant = fp8_operand(weight, format)
        hidden = octile.gemm(
            rows, pair, bias, out_dtype=Quantized, gate=mlp.gate, power_of_two=rule,
            constant_weights=is_constant,
        )  # fmt: skip
    else:
        width = weight.shape[1 if format.transposed else 0]
        sums = x.new_empty((*x.shape[:-1], 2 * width), dtype=dtype)
        for parts, half in zip(inputs, sums.chunk(2, -1), strict=True):
            multiply_quantized(rows, *parts, dtype, half)
        hidden = octile.gate_quantize(sums, mlp.gate, power_of_two=rule)
    return multiply_quantized(hidden, *down, dtype)


def _parts(layer: Any) -> tuple[Tensor, Format, Tensor | None]:
    return layer._parameters["weight"], layer._formats["weight"], layer.bias
