"""DeepGEMM's layouts for scales. Octile's products read any strides, so none of this is needed."""

from torch import Tensor

from octile._operands import ceil_div
from octile.compat.deep_gemm._arguments import Block, Recipe, check_block, require_tensor

_TMA_ALIGNMENT = 16


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Rounds `x` elements up to a multiple of 16 bytes."""
    if element_size < 1 or _TMA_ALIGNMENT % element_size != 0:
        raise ValueError(f"get_tma_aligned_size: element_size is {element_size}; it must divide 16")
    step = _TMA_ALIGNMENT // element_size
    return ceil_div(x, step) * step


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Returns `sf` `[..., rows, blocks]` column-major, each column padded to 16 bytes."""
    call = "get_mn_major_tma_aligned_tensor"
    if require_tensor(call, "sf", sf).ndim not in (2, 3):
        raise ValueError(f"{call}: sf has shape {list(sf.shape)}; it must have 2 or 3 dimensions")
    rows, blocks = sf.shape[-2:]
    pitch = get_tma_aligned_size(rows, sf.element_size())
    strides = (pitch * blocks, 1, pitch)[-sf.ndim :]
    return sf if sf.stride() == strides else sf.new_empty_strided(sf.shape, strides).copy_(sf)


def get_col_major_tma_aligned_tensor(x: Tensor) -> Tensor:
    return get_mn_major_tma_aligned_tensor(x)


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
    call = "transform_sf_into_required_layout"
    rows = recipe[1] if len(recipe) == 3 and not is_sfa else recipe[0]
    groups = () if num_groups is None else (num_groups,)
    name = "a" if is_sfa else "b"
    check_block(
        call, name, (*groups, mn, k), require_tensor(call, "sf", sf).shape, (rows, recipe[-1])
    )
    if sf.shape[:-2] != groups:
        raise ValueError(
            f"{call}: sf has shape {list(sf.shape)} but num_groups is {num_groups}; it must be "
            "the size of sf's first of three dimensions, or None for two"
        )
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 else sf
