"""A weight's gradient from torch's BF16 products."""

import torch
from torch import Tensor

from octile.nn._training.group_sums import group_bounds

# What torch's grouped product takes.
_ALIGNED_BYTES = 16
_MOST_GROUPS = 1023


def bf16_weight_gradient(grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
    """`grad.T @ x` in BF16, for each group of rows if there are `offsets`."""
    result: Tensor = _multiply(grad.bfloat16(), x, offsets)
    return result


def _result_shape(grad: Tensor, x: Tensor, offsets: Tensor | None) -> tuple[int, ...]:
    return *(() if offsets is None else offsets.shape), grad.shape[1], x.shape[1]


def _aligned(matrix: Tensor) -> Tensor:
    """Row-major, with zeros after each row where its length is not aligned."""
    rows, columns = matrix.shape
    width = columns + -columns % (_ALIGNED_BYTES // matrix.itemsize)
    if matrix.stride() == (columns, 1) == (width, 1) and matrix.data_ptr() % _ALIGNED_BYTES == 0:
        return matrix
    padded = matrix.new_zeros((rows, width))
    padded[:, :columns] = matrix
    return padded


def _grouped(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    bounds = group_bounds(offsets, len(x))
    a, b, ends = _aligned(grad).T, _aligned(x), bounds[1:]
    parts = [torch._grouped_mm(a, b, ends[:_MOST_GROUPS])]
    for first in range(_MOST_GROUPS, len(ends), _MOST_GROUPS - 1):
        # Groups start at row 0, so the earlier ones come again as one, which is dropped.
        parts.append(torch._grouped_mm(a, b, bounds[first : first + _MOST_GROUPS])[1:])
    sums = parts[0] if len(parts) == 1 else torch.cat(parts)
    sums = sums[:, : grad.shape[1], : x.shape[1]].contiguous()
    # torch does not promise to write an empty group's result.
    return sums.masked_fill_((bounds.diff() == 0)[:, None, None], 0)


# An op, since a compiler may choose other strides and addresses than those it traced.
@torch.library.custom_op("octile::bf16_weight_gradient", mutates_args=())
def _multiply(grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
    if 0 in (shape := _result_shape(grad, x, offsets)) or len(x) == 0:
        return x.new_zeros(shape)
    with torch.autocast(x.device.type, enabled=False):
        return grad.T @ x if offsets is None else _grouped(grad, x, offsets)


@_multiply.register_fake
def _(grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
    return x.new_empty(_result_shape(grad, x, offsets))
