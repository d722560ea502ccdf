"""DeepGEMM's weight gradients, grouped over K into `d` `[G, M, N]`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from octile._operands import BLOCK, Operand, ceil_div
from octile._runtime.operation import operation
from octile.compat.deep_gemm._arguments import (
    REMEMBERED_CHECKS,
    Pair,
    Recipe,
    Shape,
    check_block,
    check_recipe,
    launch,
    require_tensor,
    scaled,
    transposed,
)
from octile.compat.deep_gemm._settings import settings


def k_grouped_gemm(
    a: Operand,
    b: Operand,
    lengths: Tensor,
    out: Tensor,
    accumulate: bool,
    num_sms: int | None,
    batch_invariant: bool,
    pdl: bool,
) -> None:
    """`grouped_wgrad`, given each group's length."""


_grouped_wgrad = operation(k_grouped_gemm, "grouped_wgrad")


def _layout(call: str, grouped_layout: Tensor | None, ks_tensor: Tensor | None) -> Tensor:
    if (grouped_layout is None) == (ks_tensor is None):
        raise TypeError(f"{call}: pass either grouped_layout or its earlier name, ks_tensor")
    layout = grouped_layout if ks_tensor is None else ks_tensor
    return require_tensor(call, "grouped_layout", layout)


def _check_lengths(call: str, a: Pair, b: Pair, m: int, n: int, lengths: Sequence[int]) -> None:
    sizes = (a[0].numel(), a[1].shape, m), (b[0].numel(), b[1].shape, n)
    _check_sizes(call, sizes, tuple(lengths))


@functools.lru_cache(maxsize=REMEMBERED_CHECKS)
def _check_sizes(
    call: str, sizes: tuple[tuple[int, Shape, int], ...], lengths: tuple[int, ...]
) -> None:
    k = sum(lengths)
    padded_k = sum(ceil_div(length, BLOCK) for length in lengths) * BLOCK
    for name, (elements, scales, rows) in zip("ab", sizes, strict=True):
        if elements != rows * k:
            raise ValueError(
                f"{call}: {name} has {elements} elements but ks_cpu is {list(lengths)}; for "
                f"{rows} rows it must have {rows * k}"
            )
        check_block(call, name, (rows, padded_k), scales, (1, BLOCK))


def _run(call: str, a: Pair, b: Pair, d: Tensor, lengths: Tensor, c: Tensor | None) -> None:
    if lengths.dtype is not torch.int32:
        lengths = lengths.int()
    launch(call, _grouped_wgrad, a, b, d, c, lengths=lengths)


def _check_wgrad_recipe(call: str, recipe: Recipe) -> None:
    if tuple(recipe) != (1, 1, BLOCK):
        raise ValueError(f"{call}: recipe is {recipe}; it must be (1, 1, 128)")


def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`d[g] = a[g] @ b[g].T + c[g]`, where flat data hold each group's `[rows, k]` in turn.

    The scales are `[rows, sum of ceil(k / 128)]`. `grouped_layout` (once `ks_tensor`) holds each
    group's k. `ks_cpu` (once `ks`) is the same on the host, and serves only to check the sizes.
    """
    call = "k_grouped_fp8_gemm_nt_contiguous"
    (a_data, a_scales), (b_data, b_scales) = scaled(call, "a", a), scaled(call, "b", b)
    _check_wgrad_recipe(call, recipe)
    if use_psum_layout:
        raise ValueError(f"{call}: use_psum_layout is set, but flat data have no gaps; drop it")
    if len(shape := require_tensor(call, "d", d).shape) != 3:
        raise ValueError(f"{call}: d has shape {list(shape)}; it must be [G, M, N]")
    if lengths := ks_cpu or ks:
        _check_lengths(call, a, b, shape[1], shape[2], lengths)
    if a_data.ndim != 1 or b_data.ndim != 1:
        a, b = (a_data.reshape(-1), a_scales), (b_data.reshape(-1), b_scales)
    _run(call, a, b, d, _layout(call, grouped_layout, ks_tensor), c)


def _flattened(operand: Pair, lengths: Sequence[int]) -> Pair:
    """Only flat data may have groups that start between multiples of 128."""
    data, scales = operand
    groups = data.view(torch.uint8).split(list(lengths), dim=1)
    return torch.cat([group.flatten() for group in groups]).view(data.dtype), scales


def k_grouped_fp8_gemm_tn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`d[g] = a[group g].T @ b[group g] + c[g]`, for data `[sum of k, rows]`.

    The scales are `[sum of ceil(k / 128), rows]`. With `use_psum_layout`, `grouped_layout` holds
    each group's end, the next group starts on a multiple of 128, and the gaps hold zeros.
    """
    call = "k_grouped_fp8_gemm_tn_contiguous"
    a, b = transposed(call, "a", a), transposed(call, "b", b)
    _check_wgrad_recipe(call, recipe)
    layout, lengths = _layout(call, grouped_layout, ks_tensor), ks_cpu if ks is None else ks
    if use_psum_layout:
        if settings.alignment != BLOCK:
            raise ValueError(
                f"{call}: use_psum_layout is set and the alignment is {settings.alignment}; call "
                "set_mk_alignment_for_contiguous_layout(128)"
            )
        check_recipe(call, a, b, recipe, None, None)
        padded_ends = (layout + (BLOCK - 1)) // BLOCK * BLOCK
        layout = padded_ends.diff(prepend=layout.new_zeros(1))
    elif lengths is None:
        raise ValueError(f"{call}: ks_cpu is None; without use_psum_layout it must be given")
    else:
        _check_lengths(call, a, b, len(a[0]), len(b[0]), lengths)
        if any(length % BLOCK for length in lengths):
            a, b = _flattened(a, lengths), _flattened(b, lengths)
    _run(call, a, b, d, layout, c)
