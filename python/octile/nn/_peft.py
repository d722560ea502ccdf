"""Where PEFT's wrappers would go wrong around FP8 weights. PEFT is never imported.

PEFT has no hook for quantized layers that covers all of its methods, so a wrapper's class is
extended when it first holds such a layer. Around other layers it behaves as before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from octile.nn._layer import Layer
from octile.nn._parallel.forward import is_sharded_by_expert
from octile.nn._weights.distributed import is_dtensor
from octile.nn._weights.format import as_bytes
from octile.nn._weights.weight import BlockScaled, Fp8Weight

NO_SHARDED_ADAPTERS = (
    "an adapter on experts cannot be split by expert; name only linear layers in target_modules, "
    "or use fully_shard in place of shard_experts"
)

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
    """A weight's bits before a merge. Subtracting the adapter would round it once more."""

    bits: Tensor
    scales: Tensor
    merged: tuple[float, float]
    """Tells whether the weight has been changed since."""


def _place_of_weight(wrapper: Any) -> tuple[Module, str]:
    return wrapper.get_base_layer(), getattr(wrapper, "parameter_name", "weight")


def _weight_of(wrapper: Any) -> Fp8Weight | None:
    layer, name = _place_of_weight(wrapper)
    weight = layer._parameters.get(name)
    return weight if isinstance(weight, Fp8Weight) and not weight.is_meta else None


def _has_its_fp8_values(layer: Layer, name: str) -> bool:
    master, earlier = layer._parameters.get(name), layer._earlier.get(name)
    if master is None or earlier is None or master.is_meta or is_dtensor(master):
        return False
    return torch.equal(layer._whole_fp8(name, master, earlier).dequantize(), master)


@contextlib.contextmanager
def _back_in_fp8(layer: Module, name: str) -> Iterator[None]:
    """For a master weight that came from FP8: every product would round a plain merge away."""
    if not (isinstance(layer, Layer) and _has_its_fp8_values(layer, name)):
        yield
        return
    master = layer._held(name)
    layer._freeze(name)
    try:
        yield
    finally:
        master.detach().copy_(layer._as_master(name, layer._held(name)))
        setattr(layer, name, master)


def _checksums(weight: Fp8Weight) -> tuple[float, float]:
    matrices = weight.format.matrices(as_bytes(weight.e4m3))
    return sum(int(matrix.sum()) for matrix in matrices), float(weight.scales.cpu().double().sum())


def _take_unmerged(wrapper: Any, weight: Fp8Weight) -> tuple[Tensor, Tensor] | None:
    kept: _Unmerged | None = vars(wrapper).pop("_fp8_unmerged", None)
    return (kept.bits, kept.scales) if kept and kept.merged == _checksums(weight) else None


def _merging(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        with _back_in_fp8(*_place_of_weight(wrapper)):
            before = None
            if (weight := _weight_of(wrapper)) is not None:
                before = _take_unmerged(wrapper, weight)
                if not wrapper.merged:
                    before = as_bytes(weight.e4m3).to("cpu", copy=True), weight.scales.clone()
            original(wrapper, *args, **kwargs)
            if before and wrapper.merged and (weight := _weight_of(wrapper)) is not None:
                wrapper._fp8_unmerged = _Unmerged(*before, _checksums(weight))

    return merge


def _unmerging(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def unmerge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        with _back_in_fp8(*_place_of_weight(wrapper)):
            weight = _weight_of(wrapper)
            before = None if weight is None else _take_unmerged(wrapper, weight)
            original(wrapper, *args, **kwargs)
            if before and (weight := _weight_of(wrapper)) is not None:
                as_bytes(weight.e4m3).copy_(before[0])
                weight.scales.copy_(before[1])

    return unmerge
