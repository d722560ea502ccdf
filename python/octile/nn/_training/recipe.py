"""The choices that a trainer has in how a layer computes."""

from typing import NamedTuple


class Recipe(NamedTuple):
    """How a layer quantizes, and how it computes its weight's gradient.

    Attributes:
        power_of_two: Round every new scale up to a power of two: those of the weight, the input
            and the output's gradient. None keeps the layer's rule, which is off unless its
            checkpoint's `scale_fmt` is "ue8m0".
        bf16_weight_gradient: Multiply the unquantized input and output gradient in BF16, as torch
            does under autocast. The backward pass then keeps the input in BF16.
        main_grad: Add the gradient straight into the weight's FP32 `main_grad`, if it has one, and
            set its `grad_added_to_main_grad`, as Megatron expects.
        keep_transposes: Keep the transpose of a weight that is held in FP8 only, at a second byte
            for each element. Otherwise each backward pass makes it again.
    """

    power_of_two: bool | None = None
    bf16_weight_gradient: bool = False
    main_grad: bool = False
    keep_transposes: bool = False


def check_recipe(call: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"{call}: recipe is {recipe!r}; it must be an octile.nn.Recipe")
    for name, value in recipe._asdict().items():
        if not isinstance(value, bool) and value is not Recipe._field_defaults[name]:
            raise TypeError(f"{call}: recipe has {name} = {value!r}; it must be True or False")
