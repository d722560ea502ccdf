"""Where PEFT's wrappers would go wrong around FP8 weights. PEFT is never imported.

PEFT has no hook for quantized layers that covers all of its methods, so a wrapper's class is
extended when it first holds such a layer. Around other layers it behaves as before.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils import parametrize

from octile.nn._layer import Layer
from octile.nn._parallel.forward import is_sharded_by_expert
from octile.nn._weights.format import Format
from octile.nn._weights.rounding import round_small_update
from octile.nn._weights.weight import BlockScaled, Fp8Weight

NO_SHARDED_ADAPTERS = (
    "an adapter on experts cannot be split by expert; name only linear layers in target_modules, "
    "or use fully_shard in place of shard_experts"
)

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes

_extended: set[type] = set()


def trains_a_copy(module: Module) -> bool:
    """Whether this is the wrapper of one of `modules_to_save`."""
    return "modules_to_save" in getattr(type(module), "adapter_layer_names", ())


def adapts_a_parameter(module: Module) -> bool:
    """Whether this is the wrapper of one of `target_parameters`."""
    return hasattr(type(module), "get_param")


def serve_wrappers(model: Module) -> None:
    """For the wrappers that were there before `convert`."""
    for part in model.modules():
        if isinstance(base := part._modules.get("base_layer"), Module):
            _on_wrapping(part, "base_layer", base)


def _on_wrapping(wrapper: Module, name: str, module: Module | None) -> None:
    if module is None or name not in ("base_layer", "original_module"):
        return
    cls: Any = type(wrapper)
    layers = [part for part in module.modules() if isinstance(part, Layer)]
    if adapts_a_parameter(wrapper) and is_sharded_by_expert(module):
        raise ValueError(f"{cls.__name__}: {NO_SHARDED_ADAPTERS}")
    if trains_a_copy(wrapper):
        # The copy needs master weights, and is saved under the original's keys.
        for layer in layers:
            for weight in layer._formats:
                layer._thaw(weight)
    elif (
        layers
        and hasattr(cls, "get_base_layer")
        and hasattr(cls, "unmerge")
        and cls not in _extended
    ):
        _extended.add(cls)
        cls.merge, cls.unmerge = _merging(cls.merge), _unmerging(cls.unmerge)
        if adapts_a_parameter(wrapper):
            _spare_needless_swaps()


torch.nn.modules.module.register_module_module_registration_hook(_on_wrapping)


@functools.cache
def _spare_needless_swaps() -> None:
    """An adapter on experts parametrizes them on every call, and torch then swaps the weight with
    itself, which fails once `torch.compile` has seen it."""
    original = parametrize._maybe_set

    def maybe_set(dest: Tensor, src: Tensor) -> None:
        if dest is not src or not isinstance(dest, BlockScaled):
            original(dest, src)

    parametrize._maybe_set = maybe_set


class _Unmerged(NamedTuple):
    """A weight's bits before a merge that rounded it. Subtracting the adapter would round again."""

    bits: list[Tensor]
    merged: list[int]
    """Checksums, which tell whether the weight has been changed since."""


def _weight_of(wrapper: Any) -> tuple[Tensor, Format] | None:
    """The wrapped weight, if it is an Octile layer's and this process has all its values."""
    layer, name = wrapper.get_base_layer(), getattr(wrapper, "parameter_name", "weight")
    weight = layer._parameters.get(name)
    if not isinstance(layer, Layer) or name not in layer._formats:
        return None
    is_whole = type(weight) in (Parameter, Fp8Weight) and not weight.is_meta
    return (weight, layer._formats[name]) if is_whole else None


def _bits(weight: Tensor) -> list[Tensor]:
    parts = [weight.e4m3, weight.scales] if isinstance(weight, Fp8Weight) else [weight.detach()]
    return [part.view(_INTEGERS[part.itemsize]) for part in parts]


def _checksums(weight: Tensor) -> list[int]:
    """A matrix at a time, since a sum first widens its terms."""
    stacks = (part if part.ndim == 3 else [part] for part in _bits(weight))
    return [int(matrix.sum()) for stack in stacks for matrix in stack]


def _take_unmerged(wrapper: Any, weight: Tensor) -> list[Tensor] | None:
    kept: _Unmerged | None = vars(wrapper).pop("_fp8_unmerged", None)
    return kept.bits if kept and kept.merged == _checksums(weight) else None


def _merging(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        if (found := _weight_of(wrapper)) is None:
            original(wrapper, *args, **kwargs)
            return
        weight, format = found
        was_merged, kept = wrapper.merged, _take_unmerged(wrapper, weight)
        before, dtype = [part.clone() for part in _bits(weight)], weight.dtype
        original(wrapper, *args, **kwargs)
        weight, _ = _weight_of(wrapper) or found  # some methods assign a new parameter
        is_rounded = isinstance(weight, Fp8Weight) or round_small_update(
            weight.detach(), before[0].view(dtype), format
        )
        if not was_merged:
            kept = [part.cpu() for part in before] if is_rounded else None
        if kept and wrapper.merged:
            wrapper._fp8_unmerged = _Unmerged(kept, _checksums(weight))

    return merge


def _unmerging(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def unmerge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        found = _weight_of(wrapper)
        kept = None if found is None else _take_unmerged(wrapper, found[0])
        original(wrapper, *args, **kwargs)
        if kept and (found := _weight_of(wrapper)):
            for part, bits in zip(_bits(found[0]), kept, strict=True):
                part.copy_(bits)

    return unmerge
