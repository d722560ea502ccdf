"""How a product departs from the default."""

from typing import NamedTuple

import torch
from torch import Tensor

from octile._runtime.visibility import is_compiling
from octile.nn._training.gathered import GatheredWeight
from octile.nn._training.main_grad import MainGrad, main_grads
from octile.nn._training.operands import Operands
from octile.nn._training.recipe import Recipe
from octile.nn._training.scope import scope
from octile.nn._training.transposes import frozen_operands
from octile.nn._weights.format import Format
from octile.nn._weights.weight import Fp8Weight


class Extras(NamedTuple):
    operands: Operands | None
    """The weight in FP8, if it need not be quantized."""
    bf16_gradient: bool
    main_grad: MainGrad | None


def extras_for(weight: Tensor, format: Format, recipe: Recipe | None) -> list[Extras] | None:
    """For up to two products, or None for the default. `weight` is the layer's parameter."""
    # Compiled code could neither notice a write to the weight nor set a trainer's flag.
    is_eager = not is_compiling()
    operands = scope.operands(weight, format) if is_eager and scope.depth else None
    if type(weight) is GatheredWeight:
        operands = weight.operands()
    if recipe is None and operands is None:
        return None
    in_bf16 = recipe is not None and recipe.bf16_weight_gradient
    totals = main_grads(weight, format) if is_eager and recipe and recipe.main_grad else None
    return [
        Extras(operands[half] if operands else None, in_bf16, totals[half] if totals else None)
        for half in (0, -1)
    ]


def frozen_extras(weight: Tensor, recipe: Recipe | None) -> list[Extras] | None:
    """The same, for a weight that is held in FP8 only."""
    if recipe is None or not recipe.keep_transposes or type(weight) is not Fp8Weight:
        return None
    operands = frozen_operands(weight) if torch.is_grad_enabled() and not is_compiling() else None
    return [Extras(operands[half], False, None) for half in (0, -1)] if operands else None
