"""Makes FSDP2 quantize each shard of a master weight before it gathers them.

FSDP looks for its two extension methods on a parameter's local tensor. It is shown a stand-in
there, so that optimizers, state dicts and checkpoints go on seeing plain tensors.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from octile.nn._layer import Layer
from octile.nn._training.gathered import GatheredWeight
from octile.nn._weights import rounding
from octile.nn._weights.distributed import fsdp_parameters, is_fp8, refresh_fsdp
from octile.nn._weights.format import BLOCK, E4M3, Format, as_bytes, blocks


def gather_in_fp8(model: Module) -> list[str]:
    """Makes `fully_shard` gather `model`'s master weights in FP8, and returns their names.

    Every process must call it, after `convert` and `fully_shard`, and between steps. The layers'
    results keep their bits. Other code that reads a gathered weight gets its FP8 values.

    A weight is gathered as before if its shards cut through a 128x128 block, or if anything but
    Octile's layers holds it.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"gather_in_fp8: model is a {type(model).__name__}; it must be a torch.nn.Module"
        )
    sharded: list[Any] = [part for part in model.modules() if hasattr(part, "reshard")]
    if not sharded:
        raise ValueError(
            f"gather_in_fp8: no part of this {type(model).__name__} is sharded; "
            "call fully_shard first, and pass the module that it was applied to"
        )
    for module in sharded:
        module.reshard()
    chosen = [each for each in fsdp_parameters(model) if _can_gather_in_fp8(each)]
    for parameter in chosen:
        if not isinstance(parameter, _GathersInFp8):
            original: type = type(parameter)
            parameter.__class__ = _extended(original)
    refresh_fsdp(model)
    weights = {id(parameter.sharded_param) for parameter in chosen}
    return [name for name, weight in model.named_parameters() if id(weight) in weights]


def _format(parameter: Any) -> Format | None:
    """That of all the layers which hold it, if they agree and nothing else holds it."""
    info = parameter._module_info
    owners = [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]
    formats = {
        module._formats.get(name) if isinstance(module, Layer) else None
        for module, name in zip(*owners, strict=True)
    }
    return formats.pop() if len(formats) == 1 else None


def _can_gather_in_fp8(parameter: Any) -> bool:
    if _format(parameter) is None or is_fp8(parameter.sharded_param) or parameter.is_dtensor:
        return False
    # FSDP can gather data and scales only along the first axis, and only from the full group.
    mesh, after_forward = parameter.mesh_info, parameter.post_forward_mesh_info
    if getattr(mesh, "shard_mesh_size", 1) == 1 or after_forward not in (None, mesh):
        return False
    shape, rows = parameter.padded_sharded_param_size, len(parameter.sharded_param)
    has_whole_blocks = len(shape) == 3 or (shape[0] % BLOCK == 0 and rows % BLOCK == 0)
    return parameter.fsdp_placement.dim == 0 and has_whole_blocks and shape.numel() > 0


class _Shard(NamedTuple):
    """A master weight's shard, with the zeros that make it as long as the others."""

    values: Tensor
    format: Format

    def size(self) -> torch.Size:
        return self.values.shape

    def to(self, *arguments: Any, **options: Any) -> "_Shard":
        return self._replace(values=self.values.to(*arguments, **options))

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: Module, policy: Any
    ) -> tuple[tuple[Tensor, Tensor], torch.Size]:
        # A layer would have quantized the weight after FSDP's cast.
        values = self.values.to(policy.param_dtype or self.values.dtype)
        # The first axis must stay the sharded one.
        format = self.format if values.ndim == 3 else self.format._replace(transposed=False)
        data, scales = rounding.quantize(values, format)
        return (as_bytes(data).contiguous(), scales.contiguous()), shape

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, Tensor], shape: torch.Size, dtype: Any, *, out: Any = None
    ) -> tuple[Tensor, tuple[()]] | None:
        if out is not None:  # which is a view of the buffers that FSDP has just filled again
            return None
        data, scales = gathered[0][: shape[0]].view(E4M3), gathered[1]
        if len(shape) == 3:
            return GatheredWeight(data, scales[: shape[0]], self.format, dtype), ()
        data, scales = map(self.format.arrange, (data, scales[: blocks(shape[0])]))
        return GatheredWeight(data, scales, self.format, dtype), ()


class _GathersInFp8:
    """Goes before the class of FSDP's record of a parameter."""

    @property
    def _sharded_local_tensor(self: Any) -> Any:
        if is_fp8(self.sharded_param):  # `convert` has since frozen it
            return self.sharded_param._local_tensor
        if (format := _format(self)) is None:
            raise RuntimeError(
                "gather_in_fp8: layers that share a weight now differ in power_of_two; "
                "give them the same recipe"
            )
        return _Shard(self._sharded_param_data.view(self.padded_sharded_param_size), format)


@functools.cache
def _extended(original: type) -> type:
    return type(original.__name__, (_GathersInFp8, original), {})
