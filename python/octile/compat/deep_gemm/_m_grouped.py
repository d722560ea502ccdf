"""DeepGEMM's products grouped over rows, where `b` `[G, N, K]` holds the experts."""

from torch import Tensor

from octile._ops.gemm import grouped_gemm
from octile.compat.deep_gemm._arguments import (
    Block,
    Pair,
    Recipe,
    check_recipe,
    launch,
    scaled,
    transposed,
)
from octile.compat.deep_gemm._settings import settings


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """Multiplies each row of `a` `[M, K]` by its expert.

    `grouped_layout`, once called `m_indices`, is an expert for each row, or -1 for padding. With
    `use_psum_layout` it is each group's end, and the next group starts on the alignment.
    """
    call = "m_grouped_fp8_gemm_nt_contiguous"
    a, b = scaled(call, "a", a), scaled(call, "b", b)
    if recipe or recipe_a or recipe_b:
        check_recipe(call, a, b, recipe, recipe_a, recipe_b)
    if (grouped_layout is None) == (m_indices is None):
        raise TypeError(f"{call}: pass either grouped_layout or its earlier name, m_indices")
    # With an expert for each row DeepGEMM writes the padding whatever ensure_zero_padding says,
    # and callers read it.
    zero_padding = ensure_zero_padding or not use_psum_layout
    layout = grouped_layout if m_indices is None else m_indices
    launch(
        call, grouped_gemm, a, b, d, None, alignment=settings.alignment, zero_padding=zero_padding,
        expected_rows=expected_m_for_psum_layout,
        **{"offsets" if use_psum_layout else "indices": layout},
    )  # fmt: skip


def m_grouped_fp8_gemm_nn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """As `m_grouped_fp8_gemm_nt_contiguous`, for `b` `[G, K, N]`."""
    m_grouped_fp8_gemm_nt_contiguous(
        a, transposed("m_grouped_fp8_gemm_nn_contiguous", "b", b), d, grouped_layout, recipe,
        recipe_a, recipe_b, use_psum_layout=use_psum_layout,
        ensure_zero_padding=ensure_zero_padding, m_indices=m_indices,
    )  # fmt: skip


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe | None = None,
    recipe_a: Block | None = None,
    recipe_b: Block | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Multiplies the first `masked_m[g]` rows of `a[g]` by expert `g`. `expected_m` is a hint."""
    call = "m_grouped_fp8_gemm_nt_masked"
    a, b = scaled(call, "a", a), scaled(call, "b", b)
    if recipe or recipe_a or recipe_b:
        check_recipe(call, a, b, recipe, recipe_a, recipe_b)
    launch(call, grouped_gemm, a, b, d, None, counts=masked_m, expected_rows=expected_m)
