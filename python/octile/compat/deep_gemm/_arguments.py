"""What DeepGEMM's products have in common: operands, recipes, `c`, and the launch."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from octile._operands import BLOCK, require_tensor, split
from octile._runtime.frameworks import empty
from octile.compat.deep_gemm._settings import settings

Pair = tuple[Tensor, Tensor]
Recipe = tuple[int, int, int]
"""The rows of `a`, the rows of `b`, and the K that one scale covers."""
Block = tuple[int, int]
"""The rows and the K that one scale covers."""
Shape = tuple[int, ...]

REMEMBERED_CHECKS = 4096
"""Checks on shapes cost microseconds in Python, and a model repeats its shapes."""


def scaled(call: str, name: str, operand: Pair) -> Pair:
    data, scales = split(call, name, operand)
    return data, require_tensor(call, f"{name}'s scales", scales)


def transposed(call: str, name: str, operand: Pair) -> Pair:
    data, scales = scaled(call, name, operand)
    if data.ndim < 2:
        raise ValueError(f"{call}: {name} has shape {list(data.shape)}; it must be a matrix")
    return data.mT, scales.mT if scales.ndim >= 2 else scales


def check_block(call: str, name: str, shape: Shape, found: Shape, block: Block) -> None:
    """The library goes by the scales' shape alone, so that must say what the recipe says."""
    rows, k = block
    if k != BLOCK or (rows != 1 and rows != BLOCK):
        raise ValueError(
            f"{call}: the recipe gives {name} a scale for each {rows}x{k} block; quantize it in "
            "1x128 or 128x128 blocks"
        )
    if len(shape) < 2:
        raise ValueError(f"{call}: {name} has shape {list(shape)}; it must be a matrix")
    expected = (-(-shape[-2] // rows), -(-shape[-1] // k))
    if len(found) < 2 or (found[-2], found[-1]) != expected:
        raise ValueError(
            f"{call}: {name}'s scales has shape {list(found)} but the recipe's {rows}x{k} blocks "
            f"need {[*shape[:-2], *expected]}; pass the recipe that {name} was quantized with"
        )


@functools.lru_cache(maxsize=REMEMBERED_CHECKS)
def check_recipe_shapes(
    call: str,
    a: Shape,
    a_scales: Shape,
    b: Shape,
    b_scales: Shape,
    recipe: Recipe | None,
    a_block: Block | None,
    b_block: Block | None,
) -> None:
    if recipe is not None:
        if a_block is not None or b_block is not None:
            raise ValueError(f"{call}: got recipe as well as recipe_a or recipe_b; drop one form")
        if len(recipe) != 3:
            raise ValueError(f"{call}: recipe is {recipe}; it must be (a's rows, b's rows, K)")
        a_block, b_block = (recipe[0], recipe[2]), (recipe[1], recipe[2])
    if a_block is not None:
        check_block(call, "a", a, a_scales, a_block)
    if b_block is not None:
        check_block(call, "b", b, b_scales, b_block)


def check_recipe(
    call: str, a: Pair, b: Pair, recipe: Recipe | None, a_block: Block | None, b_block: Block | None
) -> None:
    check_recipe_shapes(
        call, a[0].shape, getattr(a[1], "shape", ()), b[0].shape, getattr(b[1], "shape", ()),
        recipe and tuple(recipe), a_block and tuple(a_block), b_block and tuple(b_block),
    )  # fmt: skip


def pending_copy(call: str, c: Tensor | None, d: Tensor) -> Pair | None:
    """`(c, d)`, if `c` has to be put in `d` before the product is added to it."""
    if c is None or c is d:
        return None
    if require_tensor(call, "c", c).shape != require_tensor(call, "d", d).shape:
        raise ValueError(
            f"{call}: c has shape {list(c.shape)} but d has shape {list(d.shape)}; they must match"
        )
    same = (c.data_ptr(), c.stride(), c.dtype) == (d.data_ptr(), d.stride(), d.dtype)
    return None if same else (c.detach(), d.detach())


def launch(
    call: str,
    function: Callable[..., int | None],
    arguments: tuple[Any, ...],
    copy: Pair | None = None,
) -> None:
    """Calls the library with `arguments`, which end with head_splits, and then the settings."""
    if settings.compile_mode:
        return
    arguments += (settings.num_sms, settings.batch_invariant, False, settings.pdl)
    try:
        if copy is not None:
            function(*arguments, None)  # only checks, so that a bad call leaves `d` as it was
            source, destination = copy
            destination.copy_(source)
        needed = function(*arguments)
        if needed:
            function(*arguments, empty(arguments[0], (needed,), "scratch"))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{call}: in {error}") from None
