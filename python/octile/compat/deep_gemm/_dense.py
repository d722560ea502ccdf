"""DeepGEMM's dense and batched products. `compiled_dims` and `disable_ue8m0_cast` do nothing."""

import functools

from torch import Size, Tensor

from octile._operands import split
from octile._runtime.native import library
from octile.compat.deep_gemm._arguments import (
    REMEMBERED_CHECKS,
    Block,
    Pair,
    Recipe,
    check_recipe,
    check_recipe_shapes,
    launch,
    pending_copy,
    scaled,
    transposed,
)

_gemm = library.gemm
_permuted_gemm = library.permuted_gemm

# For each expression, the axes of a, b and d in the order of [h, M, K], [h, N, K] and [h, M, N],
# as three decimal digits.
_EINSUM_AXES = {
    "bhr,hdr->bhd": (102, 12, 102),
    "bhd,hdr->bhr": (102, 21, 102),
    "bhd,bhr->hdr": (120, 120, 12),
}


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a @ b.T + c`, for `a` `[M, K]` and `b` `[N, K]`."""
    call = "fp8_gemm_nt"
    a_data, a_scales = split(call, "a", a)
    b_data, b_scales = split(call, "b", b)
    if recipe or recipe_a or recipe_b:
        check_recipe(call, a, b, recipe, recipe_a, recipe_b)
    arguments = (a_data, a_scales, b_data, b_scales, d, None, None, c is not None, None)
    launch(call, _gemm, arguments, pending_copy(call, c, d))


def fp8_gemm_nn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a @ b + c`, for `a` `[M, K]` and `b` `[K, N]`."""
    fp8_gemm_nt(a, transposed("fp8_gemm_nn", "b", b), d, c, recipe, recipe_a, recipe_b)


def fp8_gemm_tn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a.T @ b + c`, for `a` `[K, M]` and `b` `[K, N]`."""
    a, b = transposed("fp8_gemm_tn", "a", a), transposed("fp8_gemm_tn", "b", b)
    fp8_gemm_nt(a, b, d, c, recipe, recipe_a, recipe_b)


def fp8_gemm_tt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a.T @ b.T + c`, for `a` `[K, M]` and `b` `[N, K]`."""
    fp8_gemm_nt(transposed("fp8_gemm_tt", "a", a), b, d, c, recipe, recipe_a, recipe_b)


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
    call = "fp8_gemm_nt_skip_head_mid"
    operands = (*split(call, "a", a), *split(call, "b", b))
    if recipe:
        check_recipe(call, a, b, recipe, None, None)
    if len(head_splits) != 3 or head_splits[0] is None:
        raise ValueError(f"{call}: head_splits is {head_splits}; it must be (left, mid, right)")
    launch(call, _gemm, (*operands, d, None, None, False, *head_splits))


@functools.lru_cache(maxsize=REMEMBERED_CHECKS)
def _check_einsum_recipe(
    expr: str, a: Size, a_scales: Size, b: Size, b_scales: Size, recipe: Recipe | None
) -> None:
    def permuted(name: str, shape: Size, axes: int) -> tuple[int, ...]:
        if len(shape) != 3:
            raise ValueError(f"fp8_einsum: {name} has shape {list(shape)}; it must have 3 axes")
        return tuple(shape[int(digit)] for digit in f"{axes:03}")

    a_axes, b_axes, _ = _EINSUM_AXES[expr]
    check_recipe_shapes(
        "fp8_einsum", permuted("a", a, a_axes), permuted("a's scales", a_scales, a_axes),
        permuted("b", b, b_axes), permuted("b's scales", b_scales, b_axes), recipe, None, None,
    )  # fmt: skip


def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 128, 128),
) -> None:
    """`d = einsum(expr, a, b) + c`, where `h` is a batch of products."""
    call = "fp8_einsum"
    if expr not in _EINSUM_AXES:
        raise ValueError(f"{call}: expr is {expr!r}; it must be one of {list(_EINSUM_AXES)}")
    a_axes, b_axes, d_axes = _EINSUM_AXES[expr]
    (a_data, a_scales), (b_data, b_scales) = scaled(call, "a", a), scaled(call, "b", b)
    _check_einsum_recipe(
        expr, a_data.shape, a_scales.shape, b_data.shape, b_scales.shape, recipe and tuple(recipe)
    )
    launch(call, _permuted_gemm, (
        a_data, a_axes, a_scales, a_axes, b_data, b_axes, b_scales, b_axes, d, d_axes, None, None,
        c is not None, None,
    ), pending_copy(call, c, d))  # fmt: skip
