"""Moves FP8 weights into and out of DTensors. All processes must make the same calls."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from octile.nn._weights.format import E4M3, Format, as_bytes
from octile.nn._weights.rounding import Earlier
from octile.nn._weights.shard import Fp8Shard, Region, Runs, runs_of, take
from octile.nn._weights.weight import BlockScaled, Fp8Weight


def is_dtensor(tensor: object) -> bool:
    """Without importing DTensor, which takes a second."""
    return hasattr(tensor, "device_mesh")


def local(tensor: object) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def is_fp8(weight: object) -> bool:
    return isinstance(local(weight), BlockScaled)


def placed_like(like: Any, part: Tensor) -> Tensor:
    """`part` as the local tensor of a DTensor that is placed like `like`, if that is one."""
    if not is_dtensor(like):
        return part
    from torch.distributed.tensor import DTensor

    spec = like._spec
    meta = spec.tensor_meta._replace(dtype=part.dtype)
    return DTensor(part, spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def own_part(like: Any, whole: Tensor) -> Tensor:
    """What this process would hold of `whole`, if it were placed like `like`."""
    return take(whole, _own_elements(like)) if is_dtensor(like) else whole


def sharded_like(like: Any, whole: Any) -> Any:
    """An `Fp8Weight` as a DTensor that is placed like `like`, if that is one."""
    if not is_dtensor(like):
        return whole
    format, region = whole.format, Region.of(whole.format, tuple(like.shape), _own_elements(like))
    bits = format.arrange(take(format.restore(as_bytes(whole.e4m3)), region.elements))
    e4m3 = bits.clone(memory_format=torch.contiguous_format).view(E4M3)
    return placed_like(like, Fp8Shard(e4m3, whole.scales, format, whole.dtype, region))


def gathered(tensor: Any) -> Any:
    """The whole of a tensor. An FP8 weight stays one."""
    if not is_dtensor(tensor):
        return tensor
    part = local(tensor).detach()
    if isinstance(part, BlockScaled):
        data = gathered(placed_like(tensor, part.format.restore(part.e4m3)))
        e4m3 = part.format.arrange(data).contiguous()
        return Fp8Weight(e4m3, part.scales, part.format, part.dtype)
    if part.is_meta:
        return part.new_empty(tensor.shape)
    # FSDP may keep its shards on the CPU, where NCCL cannot reach them.
    sent = (as_bytes(part) if part.itemsize == 1 else part).to(tensor.device_mesh.device_type)
    return _full_tensor(placed_like(tensor, sent)).to(part.device).view(part.dtype)


def _full_tensor(tensor: Any) -> Any:
    """transformers shards gate and up in step, with a placement that torch cannot gather alone."""
    from torch.distributed.tensor import DTensor, Shard

    mesh, [placement, *others] = tensor.device_mesh, tensor.placements
    if others or not hasattr(placement, "split_factor"):
        return tensor.full_tensor()
    axis = placement.dim
    by_rank = DTensor.from_local(tensor.to_local(), mesh, [Shard(axis)]).full_tensor()
    parts = torch.unflatten(by_rank, axis, (mesh.size(), placement.split_factor, -1))
    return parts.transpose(axis, axis + 1).reshape(tensor.shape)


def quantize_whole(weight: Any, format: Format, earlier: Earlier | None) -> Fp8Weight:
    """Gives every process the same bits, even if they began with different weights."""
    if (
        is_dtensor(weight)
        and earlier is not None
        and not (weight.is_meta or earlier.scales.is_meta)
    ):
        from torch.distributed.tensor import distribute_tensor

        first = distribute_tensor(earlier.scales.clone(), weight.device_mesh).to_local()
        earlier = earlier._replace(scales=first)
    whole = gathered(weight)
    return Fp8Weight.quantize(whole.dequantize() if is_fp8(whole) else whole, format, earlier)


def _own_elements(weight: Any) -> tuple[Runs, ...]:
    """Splits each axis's indices as DTensor splits the weight, whatever its kinds of placement."""
    mesh, elements = weight.device_mesh, []
    for axis, size in enumerate(weight.shape):
        shape = [size if other == axis else 1 for other in range(weight.ndim)]
        indices = torch.arange(size, device="cpu").view(shape)
        for mesh_axis, placement in enumerate(weight.placements):
            if hasattr(placement, "dim") and placement.dim % weight.ndim == axis:
                parts, _ = placement._split_tensor(
                    indices, mesh.size(mesh_axis), with_padding=False
                )
                indices = parts[mesh.get_local_rank(mesh_axis)]
        elements.append(runs_of(indices.flatten()))
    return tuple(elements)


def fsdp_parameters(model: torch.nn.Module) -> Iterator[Any]:
    """FSDP's record of each parameter that it has sharded."""
    for module in model.modules():
        state: Any = module._get_fsdp_state() if hasattr(module, "reshard") else None  # type: ignore[operator]
        yield from getattr(getattr(state, "_fsdp_param_group", None), "fsdp_params", ())


def refresh_fsdp(model: torch.nn.Module) -> None:
    """Makes FSDP forget the buffers that it sized for parameters that have since been replaced."""
    for parameter in fsdp_parameters(model):
        with torch.no_grad():
            parameter.reset_sharded_param()
        parameter._init_extensions()
        parameter.all_gather_outputs = []
        vars(parameter).pop("_unsharded_param", None)
