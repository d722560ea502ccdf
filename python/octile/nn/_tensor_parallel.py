"""A dense product whose weight is a DTensor: each process multiplies its own shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def multiply_shards(
    x: Any,
    weight: Any,
    bias: Any,
    outputs_axis: int,
    multiply: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(x, DTensor):
        raise TypeError(
            "Linear: weight is a DTensor but input is not; call the module that fully_shard or "
            "parallelize_module was applied to, or pass a DTensor"
        )
    mesh, features = weight.device_mesh, x.ndim - 1

    def plan(of_weight: Any, of_x: Any) -> tuple[Any, ...]:
        """On one axis of the mesh: x, its gradient, the weight's gradient, and the result."""
        if of_weight.is_shard(outputs_axis):
            return Replicate(), Partial(), of_weight, Shard(features)
        if of_weight.is_shard():
            return Shard(features), Shard(features), of_weight, Partial()
        if not of_weight.is_replicate():
            raise ValueError(f"Linear: weight is placed as {of_weight}; use Shard or Replicate")
        if of_x.is_shard() and not of_x.is_shard(features):
            return of_x, of_x, Partial(), of_x
        return (Replicate(),) * 4

    of_x, of_x_grad, of_weight_grad, of_y = zip(
        *map(plan, weight.placements, x.placements), strict=True
    )
    rows = x.redistribute(mesh, of_x).to_local(grad_placements=of_x_grad)
    part = multiply(rows, weight.to_local(grad_placements=of_weight_grad))
    shape = torch.Size((*x.shape[:-1], weight.shape[outputs_axis]))
    strides = part.new_empty(shape, device="meta").stride()
    y: Tensor = DTensor.from_local(part, mesh, of_y, shape=shape, stride=strides)
    return y if bias is None else y + bias.to(y.dtype)
