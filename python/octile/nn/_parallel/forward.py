"""The forward pass of sharded experts: the layer's own, between two exchanges."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile.nn._multiply import output_dtype
from octile.nn._parallel.exchange import collect, dispatch
from octile.nn._parallel.route import Agreed, Layout, route_of
from octile.nn._training.scope import SHARD_OF
from octile.nn._weights.format import PLAIN_DTYPES


class Sharding(NamedTuple):
    layout: Layout
    gradient_divisor: int
    argument_names: tuple[str, ...]
    """transformers' experts have other names for them than `Experts`."""
    attribute_names: tuple[str, ...]
    """The layer's, which compiled code cannot list for itself."""


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.divisor, None


def is_sharded_by_expert(layer: torch.nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is sharded_forward


def sharded_forward(layer: Any, sharding: Sharding, *args: Any, **kwargs: Any) -> Tensor:
    layout, names = sharding.layout, sharding.argument_names
    if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
        raise TypeError(f"Experts: the arguments must be {', '.join(names)}")
    x, ids, weights = *args, *(kwargs[name] for name in names[len(args) :])
    own = _own_experts(layer, sharding)
    _check_arguments(own, x, ids, weights, layout.max_tokens)

    ids = torch.where((ids >= 0) & (ids < layout.experts), ids.int(), -1)
    has_gradients = torch.is_grad_enabled()
    agreed: Agreed = {
        "top_k": ids.shape[1],
        "the input's dtype": x.dtype,
        "the output's dtype": output_dtype(x),
        "torch.is_grad_enabled()": has_gradients,
        "input.requires_grad": has_gradients and x.requires_grad,
        "topk_weights.requires_grad": has_gradients and weights.requires_grad,
    }
    route = route_of(ids, layout, agreed)
    power_of_two = next(iter(layer._formats.values())).power_of_two
    x, ids, weights = dispatch(x, ids, weights, route, power_of_two)
    # Other processes' ids fall outside this one's experts, so the layer drops them.
    ids = ids - layout.rank * layout.experts_per_rank
    return collect(type(own).forward(own, x, ids, weights), route)


def _own_experts(layer: Any, sharding: Sharding) -> Any:
    """A shallow copy of the layer that has this process's shards for its parameters.

    Swapping them into the layer would be a side effect, which compiled checkpointing refuses.
    """
    shards: dict[str, Any] = {
        name: None if weight is None else _shard(weight, sharding)
        for name, weight in layer._parameters.items()
    }
    changes = {"_parameters": shards, "num_experts": len(shards["down_proj"])}
    own = object.__new__(type(layer))
    for name in sharding.attribute_names:
        own.__dict__[name] = changes[name] if name in changes else getattr(layer, name)
    return own


def _shard(weight: Any, sharding: Sharding) -> Tensor:
    if weight.device_mesh.ndim != 1:
        raise TypeError(
            "Experts: FSDP has not gathered the weights; "
            "call the module that fully_shard was applied to"
        )
    shard: Tensor = weight.to_local()
    if not weight.requires_grad:
        return shard
    shard = _DivideGradient.apply(shard, sharding.gradient_divisor)  # type: ignore[no-untyped-call]
    if not torch.compiler.is_compiling():
        setattr(shard, SHARD_OF, weight)
    return shard


def _check_arguments(own: Any, x: Any, ids: Any, weights: Any, max_tokens: int | None) -> None:
    """Before anything is sent, or the error would be about what another process received."""
    device = own.down_proj.device
    for name, value, dtypes in (
        ("input", x, PLAIN_DTYPES),
        ("topk_ids", ids, (torch.int32, torch.int64)),
        ("topk_weights", weights, PLAIN_DTYPES),
    ):
        if not isinstance(value, Tensor) or hasattr(value, "device_mesh"):
            raise TypeError(
                f"Experts: {name} is a {type(value).__name__}; "
                "it must be a plain tensor, for this process's own tokens"
            )
        if value.dtype not in dtypes or value.device != device:
            raise ValueError(
                f"Experts: {name} is {value.dtype} on {value.device}; "
                f"it must be one of {dtypes} on {device}"
            )
    hidden = own.down_proj.shape[2 if own._formats["down_proj"].transposed else 1]
    if ids.ndim != 2 or weights.shape != ids.shape or x.shape != (len(ids), hidden):
        raise ValueError(
            f"Experts: input has shape {list(x.shape)}, topk_ids {list(ids.shape)} and "
            f"topk_weights {list(weights.shape)}; they must be [tokens, {hidden}] and twice "
            "[tokens, top_k]"
        )
    if max_tokens is not None and len(x) > max_tokens:
        raise ValueError(
            f"Experts: input has {len(x)} tokens, but shard_experts was given "
            f"max_tokens={max_tokens}; raise that, or split the batch"
        )
