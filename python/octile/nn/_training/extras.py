"""How a product with a master weight departs from the default."""

from typing import NamedTuple

from torch import Tensor

from octile.nn._training.recipe import Recipe
from octile.nn._weights.format import Format


class Extras(NamedTuple):
    bf16_gradient: bool


def extras_for(weight: Tensor, format: Format, recipe: Recipe | None) -> list[Extras] | None:
    """One for each of the weight's products, or None for the default."""
    if recipe is None:
        return None
    return [Extras(recipe.bf16_weight_gradient)] * 2
