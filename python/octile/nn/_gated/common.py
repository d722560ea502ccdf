"""What the dense and the expert function share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octile._operands import BLOCK
from octile._runtime.visibility import is_compiling, is_plain
from octile.nn._training.projection import Projection


def can_fuse(inputs: Sequence[Projection], down: Projection) -> bool:
    """`gate_backward` takes whole blocks, has one rule for scales, and gives only FP8."""
    return down.weight.shape[-1] % BLOCK == 0 and all(
        each.power_of_two == down.power_of_two and not each.wants_bf16_gradient()
        for each in (*inputs, down)
    )


def inner_dtype(dtype: torch.dtype) -> torch.dtype:
    """Gate, up or one expert's output may overflow FP16 although the layer's result does not."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


def is_eager() -> bool:
    """Otherwise a compiler or a mode sees each operation, and is best given ones without `out`."""
    return not is_compiling() and is_plain(())


def take_saved(ctx: Any) -> list[Any]:
    """Makes the list their only owner, so that each can be freed as soon as it has been used."""
    saved: list[Tensor | None] = list(ctx.saved_tensors)
    if not is_compiling():
        ctx.maybe_clear_saved_tensors()  # which does nothing under `retain_graph`
    return saved
