"""A weight's gradient from torch's BF16 products."""

import torch
from torch import Tensor

# What torch's grouped product takes.
_ALIGNED_COLUMNS = 8
_MOST_GROUPS = 1023


def bf16_weight_gradient(grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
    """`grad.T @ x` in BF16, for each group of rows if there are `offsets`."""
    result: Tensor = _multiply(grad.bfloat16(), x, offsets)
    return result


def _result_shape(grad: Tensor, x: Tensor, offsets: Tensor | None) -> tuple[int, ...]:
    return *(() if offsets is None else offsets.shape), grad.shape[1], x.shape[1]


def _spread(matrix: Tensor, places: Tensor, gaps: Tensor) -> Tensor:
    """Aligned rows: the matrix's at `places`, and zeros at `gaps`."""
    rows, columns = matrix.shape
    spread = matrix.new_empty((rows + len(gaps), columns + -columns % _ALIGNED_COLUMNS))
    spread[:, columns:] = 0
    spread[:, :columns].index_copy_(0, places, matrix)
    return spread.index_fill_(0, gaps, 0)


def _grouped(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    ends = offsets.clamp(0, len(x)).cummax(0).values.long()  # as the products read bad offsets
    # torch's product has been known to hang on an empty group, so each gets a last row of zeros.
    rows, groups = (torch.arange(len(each), device=x.device) for each in (x, ends))
    places, gaps = rows + torch.searchsorted(ends, rows, right=True), ends + groups
    a, b, ends = _spread(grad, places, gaps).T, _spread(x, places, gaps), (gaps + 1).int()
    parts = [torch._grouped_mm(a, b, ends[:_MOST_GROUPS])]
    for first in range(_MOST_GROUPS, len(ends), _MOST_GROUPS - 1):
        # Groups start at row 0, so the earlier ones come again as one, which is dropped.
        parts.append(torch._grouped_mm(a, b, ends[first - 1 :][:_MOST_GROUPS])[1:])
    sums = parts[0] if len(parts) == 1 else torch.cat(parts)
    return sums[:, : grad.shape[1], : x.shape[1]].contiguous()


# An op, so that a compiler neither changes the operands' strides nor picks another product.
@torch.library.custom_op("octile::bf16_weight_gradient", mutates_args=())
def _multiply(grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
    if 0 in (shape := _result_shape(grad, x, offsets)) or len(x) == 0:
        return x.new_zeros(shape)
    with torch.autocast(x.device.type, enabled=False):
        return grad.T @ x if offsets is None else _grouped(grad, x, offsets)


@_multiply.register_fake
def _(grad: Tensor, x: Tensor, offsets: Tensor | None) -> Tensor:
    return x.new_empty(_result_shape(grad, x, offsets))
