"""The steps of an engine's dense layers, each as one torch op with a few plain arguments.

A tracer then has a single call to record for a layer, and a graph pass a single node to rewrite.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import octile
from octile._operands import Operand

_library = torch.library.Library("octile_engines", "FRAGMENT")


def _op(function: Callable[..., Any]) -> Any:
    """Octile's calls take fake tensors too, so the function is its own fake kernel."""
    name = function.__name__
    _library.define(name + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"octile_engines::{name}", function, lib=_library)
    return getattr(torch.ops.octile_engines, name).default


def _operand(x: Tensor, x_scales: Tensor | None) -> Operand:
    return x if x_scales is None else (x, x_scales)


@_op
def linear(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    power_of_two: bool,
    batch_invariant: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    """Without `x_scales`, `x` is not quantized yet."""
    return octile.gemm(
        _operand(x, x_scales),
        (weight, scales),
        bias,
        out_dtype=out_dtype,
        power_of_two=power_of_two,
        batch_invariant=batch_invariant,
    )


@_op
def gate_quantize(x: Tensor, activation: str, power_of_two: bool) -> tuple[Tensor, Tensor]:
    return octile.gate_quantize(x, octile.Gate(activation=activation), power_of_two=power_of_two)[:]


@_op
def rms_norm_quantize(
    x: Tensor, weight: Tensor, eps: float, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    return octile.rms_norm_quantize(x, weight, eps, power_of_two=power_of_two)[:]


@_op
def add_rms_norm_quantize(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, power_of_two: bool
) -> tuple[Tensor, Tensor, Tensor]:
    pair, total = octile.add_rms_norm_quantize(x, residual, weight, eps, power_of_two=power_of_two)
    return *pair, total
