"""What DeepGEMM's products have in common: operands, recipes and epilogues."""

from typing import Any

from torch import Tensor

from octile._operands import BLOCK
from octile.compat.deep_gemm._epilogues import Alpha, Identity
from octile.compat.deep_gemm._serving import Unserved

Pair = tuple[Tensor, Tensor]
Recipe = tuple[int, int, int]
"""The rows of `a`, the rows of `b`, and the K that one scale covers."""
Block = tuple[int, int]
"""The rows and the K that one scale covers."""

_SERVED_RECIPES = ((1, BLOCK, BLOCK), (1, 1, BLOCK), (BLOCK, BLOCK, BLOCK), (BLOCK, 1, BLOCK))


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    return value


def require_pair(name: str, operand: object) -> Pair:
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a (data, scales) pair")
    return require_tensor(name, operand[0]), require_tensor(f"{name}'s scales", operand[1])


def either(name: str, value: Any, other_name: str, other: Any) -> Any:
    """An argument that DeepGEMM's releases name differently."""
    if value is not None and other is not None:
        raise TypeError(f"got {name} as well as {other_name}, which is the same; drop one")
    return other if value is None else value


def _check_sizes(name: str, sizes: Any, count: int, meaning: str) -> None:
    if (
        not isinstance(sizes, (tuple, list))
        or len(sizes) != count
        or not all(hasattr(size, "__index__") and size > 0 for size in sizes)
    ):
        raise ValueError(f"{name} is {sizes}; it must be {meaning}, as positive integers")


def rows_of_block(name: str, block: Block | None) -> int:
    if block is None:
        return 0
    _check_sizes(name, block, 2, "(rows, K)")
    if tuple(block) not in ((1, BLOCK), (BLOCK, BLOCK)):
        raise Unserved(f"{name} is {block}, whose blocks are not 1x128 or 128x128")
    return block[0]


def block_rows(recipe: Recipe | None, a_block: Block | None, b_block: Block | None) -> Block:
    """The rows of `a` and of `b` that one scale covers, or 0 where no recipe says."""
    if recipe is None:
        return rows_of_block("recipe_a", a_block), rows_of_block("recipe_b", b_block)
    if a_block is not None or b_block is not None:
        raise ValueError("got recipe as well as recipe_a or recipe_b; drop one form")
    if recipe not in _SERVED_RECIPES:
        _check_sizes("recipe", recipe, 3, "(a's rows, b's rows, K)")
        if tuple(recipe) not in _SERVED_RECIPES:
            raise Unserved(f"recipe is {recipe}, whose blocks are not 1x128 or 128x128")
    return recipe[0], recipe[1]


def factor(epilogue: Any, alpha: float | None = None) -> float:
    """What multiplies the product. `epilogue` may be the layer's, or a real DeepGEMM's."""
    if epilogue is None:
        return 1.0 if alpha is None else alpha
    if alpha is not None:
        raise ValueError(f"got alpha = {alpha} as well as an epilogue; drop one")
    kind = getattr(epilogue, "kind", getattr(epilogue, "_kind", None))
    if kind == Identity.kind:
        return 1.0
    if kind == Alpha.kind:
        return epilogue.alpha  # type: ignore[no-any-return]
    raise Unserved(f"epilogue is a {type(epilogue).__name__}, and not Identity or Alpha")
