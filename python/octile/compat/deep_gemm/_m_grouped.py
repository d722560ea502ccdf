"""DeepGEMM's products grouped over rows, where `b` `[G, N, K]` holds the experts."""

from torch import Tensor

from octile.compat.deep_gemm._arguments import Block, Pair, Recipe, block_rows, either, factor
from octile.compat.deep_gemm._operations import LAYOUTS, fp8_gemm_contiguous, fp8_gemm_masked
from octile.compat.deep_gemm._settings import settings

_NT, _NN = LAYOUTS.index("nt"), LAYOUTS.index("nn")


def nt_contiguous(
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
    epilogue: object = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """Multiplies each row of `a` `[M, K]` by its expert.

    `grouped_layout`, once called `m_indices`, is an expert for each row, or -1 for padding. With
    `use_psum_layout` it is each group's end, and the next group starts on the alignment.
    """
    a_rows = b_rows = 0
    if recipe is not None or recipe_a is not None or recipe_b is not None:
        a_rows, b_rows = block_rows(recipe, recipe_a, recipe_b)
    if grouped_layout is None or m_indices is not None:
        grouped_layout = either("grouped_layout", grouped_layout, "m_indices", m_indices)
    fp8_gemm_contiguous(
        d, a, b, _NT, grouped_layout, use_psum_layout, ensure_zero_padding,
        expected_m_for_psum_layout, 1.0 if epilogue is None else factor(epilogue), a_rows, b_rows,
        settings.packed,
    )  # fmt: skip


def nn_contiguous(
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
    epilogue: object = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """As `m_grouped_fp8_gemm_nt_contiguous`, for `b` `[G, K, N]`."""
    fp8_gemm_contiguous(
        d, a, b, _NN, either("grouped_layout", grouped_layout, "m_indices", m_indices),
        use_psum_layout, ensure_zero_padding, None, factor(epilogue),
        *block_rows(recipe, recipe_a, recipe_b), settings.packed,
    )  # fmt: skip


def nt_masked(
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
    epilogue: object = None,
) -> None:
    """Multiplies the first `masked_m[g]` rows of `a[g]` by expert `g`. `expected_m` is a hint."""
    a_rows = b_rows = 0
    if recipe is not None or recipe_a is not None or recipe_b is not None:
        a_rows, b_rows = block_rows(recipe, recipe_a, recipe_b)
    fp8_gemm_masked(
        d, a, b, masked_m, expected_m, 1.0 if epilogue is None else factor(epilogue), a_rows,
        b_rows, settings.packed,
    )  # fmt: skip
