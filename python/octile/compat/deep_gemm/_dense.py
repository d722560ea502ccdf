"""DeepGEMM's dense and batched products. `compiled_dims` and `disable_ue8m0_cast` do nothing."""

from torch import Tensor

from octile._native import library
from octile._operands import require_tensor, split
from octile.compat.deep_gemm._arguments import (
    Block,
    Pair,
    Recipe,
    check_recipe,
    launch,
    pending_copy,
    scaled,
    transposed,
)

_gemm = library.gemm

# For each expression, the axes of a, b and d in the order of [h, M, K], [h, N, K] and [h, M, N].
_EINSUM_AXES = {
    "bhr,hdr->bhd": ((1, 0, 2), None, (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), None),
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


def _permuted(name: str, tensor: Tensor, axes: tuple[int, int, int] | None) -> Tensor:
    if tensor.ndim != 3:
        raise ValueError(f"fp8_einsum: {name} has shape {list(tensor.shape)}; it must have 3 axes")
    return tensor if axes is None else tensor.permute(axes)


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
    a = _permuted("a", a[0], a_axes), _permuted("a's scales", a[1], a_axes)
    b = _permuted("b", b[0], b_axes), _permuted("b's scales", b[1], b_axes)
    out = _permuted("d", require_tensor(call, "d", d), d_axes)
    check_recipe(call, a, b, recipe, None, None)
    launch(call, _gemm, (*a, *b, out, None, None, c is not None, None), pending_copy(call, c, d))
