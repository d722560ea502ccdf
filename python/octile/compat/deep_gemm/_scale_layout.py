"""DeepGEMM's layouts for scales. Only its own products need them: Octile's read any strides."""

import torch
from torch import Tensor

from octile._operands import BLOCK, ceil_div
from octile.compat.deep_gemm._arguments import (
    Block,
    Recipe,
    block_rows,
    require_tensor,
    rows_of_block,
)
from octile.compat.deep_gemm._keywords import also_named
from octile.compat.deep_gemm._serving import Unserved, refuse_obstacles, serving

_TMA_ALIGNMENT = 16


@also_named("mn")
def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Rounds `x` elements up to a multiple of 16 bytes."""
    if element_size < 1 or _TMA_ALIGNMENT % element_size != 0:
        raise ValueError(f"get_tma_aligned_size: element_size is {element_size}; it must divide 16")
    step = _TMA_ALIGNMENT // element_size
    return ceil_div(x, step) * step


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Returns `sf` `[..., rows, blocks]` column-major, each column padded to 16 bytes."""
    label = "get_mn_major_tma_aligned_tensor: sf"
    if require_tensor(label, sf).ndim not in (2, 3):
        raise ValueError(f"{label} has shape {list(sf.shape)}; it must have 2 or 3 dimensions")
    rows, blocks = sf.shape[-2:]
    step = _TMA_ALIGNMENT // sf.element_size()
    pitch = ceil_div(rows, step) * step
    strides = (pitch * blocks, 1, pitch)[-sf.ndim :]
    return sf if sf.stride() == strides else sf.new_empty_strided(sf.shape, strides).copy_(sf)


def get_col_major_tma_aligned_tensor(x: Tensor) -> Tensor:
    return get_mn_major_tma_aligned_tensor(x)


@serving
def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Recipe | Block,
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Returns 128x128 scales as they are, and 1x128 scales column-major."""
    if require_tensor("sf", sf).dtype == torch.int32:
        raise Unserved("sf is packed in int32, and not float32 or float8_e8m0fnu")
    refuse_obstacles(sf=sf)
    if not isinstance(recipe, (tuple, list)):
        raise TypeError(f"recipe is {recipe}; it must be (rows, K) or (a's rows, b's rows, K)")
    if len(recipe) == 2:
        rows = rows_of_block("recipe", recipe)
    else:
        rows = block_rows(recipe, None, None)[0 if is_sfa else 1]
    groups = () if num_groups is None else (num_groups,)
    expected = (*groups, ceil_div(mn, rows), ceil_div(k, BLOCK))
    if sf.shape != expected:
        raise ValueError(
            f"sf has shape {list(sf.shape)} but for mn = {mn}, k = {k} and num_groups = "
            f"{num_groups}, {rows}x128 blocks need {list(expected)}; pass the recipe that it was "
            "quantized with"
        )
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 else sf
