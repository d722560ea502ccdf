"""What DeepGEMM's products have in common: operands, recipes, `c`, and the launch."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from octile._operands import BLOCK
from octile.compat.deep_gemm._settings import settings

Pair = tuple[Tensor, Tensor]
Recipe = tuple[int, int, int]
"""The rows of `a`, the rows of `b`, and the K that one scale covers."""
Block = tuple[int, int]
"""The rows and the K that one scale covers."""
Shape = tuple[int, ...]

REMEMBERED_CHECKS = 4096
"""Checks on shapes cost microseconds in Python, and a model repeats its shapes."""


def require_tensor(call: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{call}: {name} is a {type(value).__name__}; it must be a tensor")
    return value


def scaled(call: str, name: str, operand: Pair) -> Pair:
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise TypeError(f"{call}: {name} is a {type(operand).__name__}; it must be (data, scales)")
    data, scales = operand
    return require_tensor(call, name, data), require_tensor(call, f"{name}'s scales", scales)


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


def launch(
    call: str,
    product: Callable[..., Any],
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None,
    **rest: Any,
) -> None:
    """Runs one of Octile's products under the settings."""
    if settings.compile_mode:
        return
    out = d
    if c is not None and c is not d:
        if require_tensor(call, "c", c).shape != require_tensor(call, "d", d).shape:
            raise ValueError(
                f"{call}: c has shape {list(c.shape)} but d has shape {list(d.shape)}; they must "
                "match"
            )
        out = c.to(d.dtype, copy=True)  # so that a refused call leaves `d` as it was
    try:
        product(
            a, b, out=out, accumulate=c is not None, num_sms=settings.num_sms,
            batch_invariant=settings.batch_invariant, pdl=settings.pdl, **rest,
        )  # fmt: skip
    except (TypeError, ValueError) as error:
        raise type(error)(f"{call}: in {error}") from None
    if out is not d:
        d.copy_(out)
