"""DeepGEMM's dense and batched products. `compiled_dims` and `disable_ue8m0_cast` do nothing."""

from torch import Tensor

from octile.compat.deep_gemm._arguments import Block, Pair, Recipe, block_rows, factor
from octile.compat.deep_gemm._operations import LAYOUTS, fp8_gemm, fp8_gemm_skip_head_mid
from octile.compat.deep_gemm._serving import Unserved
from octile.compat.deep_gemm._settings import settings

_EXPRESSIONS = {name: layout for layout, name in enumerate(LAYOUTS) if "->" in name}


class Dense:
    """`layout` says how `a` and `b` lie: "nt" is `[M, K]` and `[N, K]`, and "tn" the reverse."""

    def __init__(self, layout: str) -> None:
        self._layout = LAYOUTS.index(layout)

    def product(
        self,
        a: Pair,
        b: Pair,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe | None = None,
        recipe_a: Block | None = None,
        recipe_b: Block | None = None,
        compiled_dims: str = "",
        disable_ue8m0_cast: bool = False,
        alpha: float | None = None,
        epilogue: object = None,
    ) -> None:
        """`d = alpha * a @ b + c`, where a "t" in the call's name transposes `a` or `b`."""
        a_rows = b_rows = 0
        if recipe is not None or recipe_a is not None or recipe_b is not None:
            a_rows, b_rows = block_rows(recipe, recipe_a, recipe_b)
        fp8_gemm(
            d, None if c is d else c, a, b, self._layout, c is not None,
            1.0 if alpha is None and epilogue is None else factor(epilogue, alpha), a_rows, b_rows,
            settings.packed,
        )  # fmt: skip


def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: tuple[int, int, int],
    recipe: Recipe | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Writes each head's `left + right` columns of `a @ b.T` around `mid` untouched ones."""
    if head_splits is None:
        raise ValueError("head_splits is None; it must be (left, mid, right)")
    fp8_gemm_skip_head_mid(
        d, a, b, head_splits, *block_rows(recipe, None, None), settings.packed,
    )  # fmt: skip


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 128, 128),
    epilogue: object = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """`d = einsum(expr, a, b) + c`, where `h` is a batch of products."""
    if expr not in _EXPRESSIONS:
        raise Unserved(f"expr is {expr!r}, and not one of {list(_EXPRESSIONS)}")
    if use_128x4_sfd_layout:
        raise Unserved("use_128x4_sfd_layout is set, which is for a quantized output")
    a_rows, b_rows = block_rows(recipe, None, None)
    fp8_gemm(
        d, None if c is d else c, a, b, _EXPRESSIONS[expr], c is not None,
        1.0 if epilogue is None else factor(epilogue), a_rows, b_rows, settings.packed,
    )  # fmt: skip
