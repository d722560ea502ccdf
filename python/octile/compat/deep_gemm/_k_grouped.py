"""DeepGEMM's weight gradients, grouped over K into `d` `[G, M, N]`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octile._operands import BLOCK
from octile.compat.deep_gemm._arguments import (
    Pair,
    Recipe,
    block_rows,
    either,
    factor,
    require_tensor,
)
from octile.compat.deep_gemm._operations import fp8_gemm_k_grouped
from octile.compat.deep_gemm._serving import Unserved
from octile.compat.deep_gemm._settings import settings


def _padded_lengths(ends: Tensor) -> Tensor:
    if ends.ndim != 1:
        raise ValueError(f"grouped_layout has shape {list(ends.shape)}; it must be [G]")
    padded_ends = (ends + (BLOCK - 1)) // BLOCK * BLOCK
    return padded_ends.diff(prepend=ends.new_zeros(1))


class KGrouped:
    def __init__(self, layout: str) -> None:
        self._is_flat = layout == "nt"

    def product(
        self,
        a: Pair,
        b: Pair,
        d: Tensor,
        ks_cpu: Sequence[int] | None = None,
        grouped_layout: Tensor | None = None,
        c: Tensor | None = None,
        recipe: Recipe = (1, 1, 128),
        compiled_dims: str = "mn",
        use_psum_layout: bool = False,
        use_padded_sf_layout: object = False,
        epilogue: object = None,
        *,
        ks: Sequence[int] | None = None,
        ks_tensor: Tensor | None = None,
    ) -> None:
        """`d[g]` is the product of group `g`'s part of K, plus `c[g]`.

        For "nt" the data are flat, each group's `[rows, k]` in turn, and the scales are
        `[rows, sum of ceil(k / 128)]`. For "tn" the data are `[sum of k, rows]`, and the scales are
        transposed too. `ks_cpu` (or `ks`) and `grouped_layout` (or `ks_tensor`) hold each k.

        With `use_psum_layout`, which is for "tn", `grouped_layout` holds each group's end. The next
        group starts on a multiple of 128, and the gaps hold zeros.
        """
        if not isinstance(use_padded_sf_layout, int):  # vLLM's copy has its epilogue here
            epilogue = either("epilogue", epilogue, "a tenth argument", use_padded_sf_layout)
        elif use_padded_sf_layout and BLOCK % settings.alignment != 0:
            # An alignment that divides 128 adds no block of scales.
            raise Unserved(f"use_padded_sf_layout is set and the alignment is {settings.alignment}")
        if block_rows(recipe, None, None) != (1, 1):
            raise ValueError(f"recipe is {recipe}; it must be (1, 1, 128)")
        lengths = either("grouped_layout", grouped_layout, "ks_tensor", ks_tensor)
        if require_tensor("grouped_layout", lengths).dtype is torch.int64:
            lengths = lengths.int()
        if not use_psum_layout:
            ks = either("ks_cpu", ks_cpu, "ks", ks)
        elif self._is_flat:
            raise Unserved("use_psum_layout is set for flat data")
        elif settings.alignment != BLOCK:
            raise Unserved(f"use_psum_layout is set and the alignment is {settings.alignment}")
        else:
            ks, lengths = None, _padded_lengths(lengths)
        fp8_gemm_k_grouped(
            d, None if c is d else c, a, b, ks, self._is_flat, use_psum_layout, lengths,
            c is not None, factor(epilogue), settings.packed,
        )  # fmt: skip
