"""DeepGEMM's dense and batched products. `compiled_dims` and `disable_ue8m0_cast` do nothing."""

from torch import Tensor

from octile._ops.gemm import gemm
from octile.compat.deep_gemm._arguments import (
    Block,
    Pair,
    Recipe,
    check_recipe,
    launch,
    scaled,
    transposed,
)

# For each expression, the axes of a, b and d in the order of [h, M, K], [h, N, K] and [h, M, N].
_EINSUM_AXES = {
    "bhr,hdr->bhd": ((1, 0, 2), (0, 1, 2), (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), (0, 1, 2)),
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
    a, b = scaled(call, "a", a), scaled(call, "b", b)
    if recipe or recipe_a or recipe_b:
        check_recipe(call, a, b, recipe, recipe_a, recipe_b)
    launch(call, gemm, a, b, d, c)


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
    a, b = scaled(call, "a", a), scaled(call, "b", b)
    if recipe:
        check_recipe(call, a, b, recipe, None, None)
    if len(head_splits) != 3 or head_splits[0] is None:
        raise ValueError(f"{call}: head_splits is {head_splits}; it must be (left, mid, right)")
    launch(call, gemm, a, b, d, None, head_splits=head_splits)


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
    a, b = scaled(call, "a", a), scaled(call, "b", b)
    a = a[0].permute(a_axes), a[1].permute(a_axes)
    b = b[0].permute(b_axes), b[1].permute(b_axes)
    check_recipe(call, a, b, recipe, None, None)
    launch(call, gemm, a, b, d.permute(d_axes), None if c is None else c.permute(d_axes))
