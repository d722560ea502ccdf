"""Keeps operations' results in autograd's graph, so that a backward pass fails when it reaches one.

Left out of the graph, a result would pass for a constant, and gradients would be silently wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _no_gradient(call: str) -> RuntimeError:
    return RuntimeError(
        f"{call}: Octile's functions have no gradient. To train, use the layers in octile.nn, in "
        "reverse mode and not exported or traced; to treat the result as a constant, detach it or "
        "its inputs"
    )


# An op, since torch.compile traces the backward pass even if it never runs.
@torch.library.custom_op("octile::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, call: str) -> Tensor:
    raise _no_gradient(call)


@_refuse_gradient.register_fake
def _(gradient: Tensor, call: str) -> Tensor:
    return gradient.new_empty((), dtype=torch.float32)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: str, run: Callable[[], Sequence[Tensor]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.inputs = call, [(tensor.shape, tensor.dtype) for tensor in inputs]
        ctx.set_materialize_grads(False)
        results = tuple(run())
        ctx.mark_dirty(*(result for result in results if any(result is each for each in inputs)))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        arrived = [gradient for gradient in gradients if gradient is not None]
        if not arrived:
            return (None,) * len(ctx.needs_input_grad)
        stand_in = _refuse_gradient(arrived[-1], ctx.call)
        # Only a tracer gets this far. It cannot add FP8 gradients, so those go to the scales.
        needed = [
            each for each, needs in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True) if needs
        ]
        least_size = min(2, max(dtype.itemsize for _, dtype in needed))
        return None, None, *(
            stand_in.to(dtype).expand(shape) if needs and dtype.itemsize >= least_size else None
            for (shape, dtype), needs in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        )  # fmt: skip


def needs_gradient(call: str, tensors: Sequence[Tensor]) -> bool:
    """Raises at once where a derivative is wanted with the result."""
    needed = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    has_tangent = forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )
    if has_tangent or (needed and torch._C._are_functorch_transforms_active()):
        raise _no_gradient(call)
    return needed


def results_without_gradient(
    call: str, run: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """`run` makes the results from `inputs`, or returns the first of those, to be overwritten."""
    return list(_WithoutGradient.apply(call, run, *inputs))  # type: ignore[no-untyped-call]
