"""Shards a model's experts over a device mesh."""

import functools
import inspect
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from octile._operands import ceil_div
from octile._runtime.native import limits
from octile.nn._experts import Experts
from octile.nn._parallel.forward import Sharding, sharded_forward
from octile.nn._parallel.route import Layout
from octile.nn._peft import NO_SHARDED_ADAPTERS, adapts_a_parameter
from octile.nn._weights.distributed import is_dtensor, is_fp8, sharded_like
from octile.nn._weights.format import E4M3, as_bytes
from octile.nn._weights.weight import Fp8Weight

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def shard_experts(
    model: Module,
    mesh: "DeviceMesh",
    *,
    max_tokens: int | None = None,
    average_gradients: bool = True,
) -> list[str]:
    """Shards every `Experts` layer in `model` over `mesh`, and returns their parameters' names.

    Every process must call it, after `convert` and before `fully_shard`. The parameters become
    DTensors with the first process's values. Each process then gives a layer its own tokens, and
    they travel in FP8 to the processes that have their experts.

    Args:
        mesh: One-dimensional. Its processes get consecutive runs of experts.
        max_tokens: The most tokens that a process gives a layer in one call. Messages are padded to
            this size, so that the layer compiles as one graph and can be captured. Without it, only
            real tokens travel, and the host waits for their number.
        average_gradients: Divide the experts' gradients by the mesh's size, as data parallelism
            does with the others. Otherwise they are those of the sum of the processes' losses.
    """
    _check_options(model, mesh, max_tokens)
    layers = {name: part for name, part in model.named_modules() if isinstance(part, Experts)}
    if not layers:
        raise ValueError(
            f"shard_experts: this {type(model).__name__} has no octile.nn.Experts; "
            "call octile.convert first"
        )
    for name, layer in layers.items():
        if adapts_a_parameter(model.get_submodule(name.rpartition(".")[0])):
            raise ValueError(f"shard_experts: {NO_SHARDED_ADAPTERS}")
        _check_layer(name or type(model).__name__, layer, mesh)

    ranks, group_name = mesh.size(), mesh.get_group().group_name
    _shard_parameters(list(layers.values()), mesh)
    for layer in layers.values():
        experts = len(layer.down_proj)
        layout = Layout(
            group_name, ranks, mesh.get_local_rank(), experts, ceil_div(experts, ranks), max_tokens
        )
        arguments = tuple(inspect.signature(layer.forward).parameters)
        attributes = (*vars(layer), "_recipe")  # which `convert` may set later
        sharding = Sharding(layout, ranks if average_gradients else 1, arguments, attributes)
        vars(layer)["forward"] = functools.partial(sharded_forward, layer, sharding)
    taken = {id(weight) for layer in layers.values() for weight in layer.parameters()}
    return [name for name, weight in model.named_parameters() if id(weight) in taken]


def _check_options(model: object, mesh: object, max_tokens: object) -> None:
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(model, Module):
        raise TypeError(
            f"shard_experts: model is a {type(model).__name__}; it must be a torch.nn.Module"
        )
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"shard_experts: mesh is a {type(mesh).__name__}; make one with init_device_mesh"
        )
    if mesh.ndim != 1:
        raise ValueError(
            f"shard_experts: mesh has {mesh.ndim} dimensions; pass one of them, as in mesh['ep']"
        )
    if mesh.size() > (most := limits().max_top_k):  # a token's sum has a term for each process
        raise ValueError(
            f"shard_experts: mesh has {mesh.size()} processes; use at most {most}, "
            "and fully_shard over the rest"
        )
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise ValueError(
            f"shard_experts: max_tokens is {max_tokens!r}; it must be a positive integer or None"
        )


def _check_layer(name: str, layer: Experts, mesh: "DeviceMesh") -> None:
    call, ranks, experts = f"shard_experts: {name!r}", mesh.size(), len(layer.down_proj)
    if any(map(is_dtensor, layer.parameters())):
        raise ValueError(f"{call} is sharded already; shard experts once, before fully_shard")
    if "forward" in vars(layer):
        raise ValueError(f"{call} has had its forward method replaced; remove that wrapper first")
    for part_name, part in layer.named_children():
        if [*part.parameters(), *part.buffers()]:
            raise ValueError(
                f"{call} has state in {part_name!r}, which cannot be split by expert; "
                "pass only the other layers"
            )
    if (ranks - 1) * ceil_div(experts, ranks) >= experts:
        raise ValueError(
            f"{call} has {experts} experts, which would leave the last of {ranks} processes with "
            f"none; use a mesh whose size divides {experts}"
        )


def _shard_parameters(layers: list[Experts], mesh: "DeviceMesh") -> None:
    """One weight at a time, so that memory falls as it goes. Shared weights stay shared."""
    holders: dict[Tensor, list[tuple[Experts, str]]] = {}
    for layer in layers:
        for name in dict(layer.named_parameters(recurse=False)):
            holders.setdefault(getattr(layer, name), []).append((layer, name))
    while holders:
        weight, places = holders.popitem()
        sharded = Parameter(_sharded(weight, mesh), weight.requires_grad)
        if weight.requires_grad:
            _replaced()[id(weight)] = weight
        for layer, name in places:
            layer.register_parameter(name, sharded)


@functools.cache
def _replaced() -> weakref.WeakValueDictionary[int, Tensor]:
    """The weights from before sharding. An optimizer with one would never train its shard."""
    replaced = weakref.WeakValueDictionary[int, Tensor]()

    def check(stepping: Optimizer, *unused: object) -> None:
        groups = stepping.param_groups if replaced else ()
        if any(id(weight) in replaced for group in groups for weight in group["params"]):
            raise RuntimeError(
                "this optimizer holds experts' weights that shard_experts has since replaced; "
                "make it after that call"
            )

    register_optimizer_step_pre_hook(check)
    return replaced


@torch.no_grad()
def _sharded(weight: Any, mesh: "DeviceMesh") -> Any:
    from torch.distributed.tensor import Shard, distribute_tensor

    if not is_fp8(weight):
        return distribute_tensor(weight.detach(), mesh, [Shard(0)])
    # Every shard holds all the scales, so the processes must agree on the whole weight.
    data, scales = (
        distribute_tensor(part.clone(), mesh).to_local()
        for part in (as_bytes(weight.e4m3), weight.scales)
    )
    like = distribute_tensor(torch.empty(weight.shape, device="meta"), mesh, [Shard(0)])
    return sharded_like(like, Fp8Weight(data.view(E4M3), scales, weight.format, weight.dtype))
