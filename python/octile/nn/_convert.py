"""Moves a model's linear layers and expert blocks to FP8."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from octile.nn._adopt import adopt, formats_of
from octile.nn._fusion.classes import fuse
from octile.nn._layer import Layer, on_freeze
from octile.nn._peft import serve_wrappers
from octile.nn._selection import Filter, choose, has_adapters
from octile.nn._training.recipe import Recipe, check_recipe
from octile.nn._transformers import is_supported, unsupported
from octile.nn._weights.distributed import refresh_fsdp
from octile.nn._weights.format import E4M3, PLAIN_DTYPES

_Model = TypeVar("_Model", bound=Module)


def convert(
    model: _Model,
    filter: Callable[[str, Module], bool] | None = None,
    *,
    trainable: bool = False,
    include_head: bool = False,
    recipe: Recipe | None = None,
) -> _Model:
    """Makes `model`'s linear layers and experts multiply in FP8, in place, and returns it.

    It takes `torch.nn.Linear`, transformers' `Conv1D`, the expert blocks that have transformers'
    common interface, and the layers of a model that transformers loaded in FP8. It leaves routers,
    PEFT's adapters and what a model keeps in FP32, and warns of other weights that it must leave.
    If the model is sharded, every process must call it.

    Args:
        filter: Gets each layer's qualified name and the layer. Those it rejects are left alone. A
            block of experts counts as one layer. For a checkpoint that was loaded for training,
            the default takes the layers that it has in FP8.
        trainable: Keep the parameters as master weights, or make some from FP8 weights. Otherwise
            only FP8 weights remain, in layers that were already Octile's too. Under PEFT's
            adapters, new master weights get no gradient.
        include_head: Convert the output head as well.
        recipe: What the layers follow from now on. Without one, Octile's layers keep their own.
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert: model is a {type(model).__name__}; it must be a torch.nn.Module")
    if filter is not None and not callable(filter):
        raise TypeError(f"convert: filter is {filter!r}; it must be a function of (name, layer)")
    if recipe is not None:
        check_recipe("convert", recipe)

    integration = _transformers_integration()
    if integration:
        integration.check_convertible(model)
        if filter is None and not include_head:
            filter = _all_but(integration.plain_in_checkpoint(model))
    elif not trainable and _has_transformers_model(model):
        raise unsupported("convert", sys.modules["transformers"].__version__)
    for part in model.modules():
        if hasattr(part, "reshard"):  # FSDP keeps the outermost parameters whole between steps
            part.reshard()  # type: ignore[operator]
    chosen, left = choose(model, filter, include_head)
    for name, module in chosen.items():
        _check_dtypes(name, module)
    for sentence in left:
        warnings.warn(f"convert: {sentence}", stacklevel=2)

    if integration:
        integration.adopt_fp8_layers(model, chosen)
    layers = _adopt_all(model, list(chosen.values()))
    for layer in layers:
        layer._follow("convert", recipe)
    # PEFT saves only its adapters, so whatever a base weight learned beside them would be lost.
    thaw = functools.partial(Layer._thaw, requires_grad=not has_adapters(model))
    _change_weights(layers, thaw if trainable else Layer._freeze)
    _leave_fused_paths(model)
    fuse(model)
    serve_wrappers(model)
    refresh_fsdp(model)
    if integration:
        integration.describe(model)
    return model


def _transformers_integration() -> Any:
    """No model can be one of transformers' unless that has been imported."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    if not is_supported(sys.modules["transformers"].__version__):
        return None
    from octile.nn._transformers import conversion

    return conversion


# A layer that is built by hand may end up in such a model too, and be saved with it.
on_freeze.append(_transformers_integration)


def _has_transformers_model(model: Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return any(isinstance(part, base) for part in model.modules())


def _all_but(modules: set[Module]) -> Filter:
    return lambda name, module: module not in modules


def _check_dtypes(name: str, module: Module) -> None:
    for weight in (getattr(module, name) for name in formats_of(module) or ()):
        if weight.dtype not in (*PLAIN_DTYPES, E4M3):
            raise ValueError(
                f"convert: {name!r} has dtype {weight.dtype}; "
                "cast it to bfloat16, float16 or float32, or leave it out with filter"
            )


def _adopt_all(model: Module, modules: list[Module]) -> list[Layer]:
    """New layers follow the scale rule of those that came from a checkpoint."""
    known = (part._formats.values() for part in model.modules() if isinstance(part, Layer))
    rule = {"power_of_two": any(format.power_of_two for each in known for format in each)}
    return [
        adopt(part, {name: f._replace(**rule) for name, f in (formats_of(part) or {}).items()})
        for part in modules
    ]


def _change_weights(layers: list[Layer], change: Callable[[Layer, str], None]) -> None:
    """One weight at a time, so that memory falls as it goes. Shared weights stay shared."""
    users: dict[Tensor, list[tuple[Layer, str]]] = {}
    for layer in layers:
        for name in layer._formats:
            users.setdefault(layer._held(name), []).append((layer, name))
    for (first, first_name), *others in (users.popitem()[1] for _ in range(len(users))):
        change(first, first_name)
        for layer, name in others:
            setattr(layer, name, first._held(first_name))


def _leave_fused_paths(model: Module) -> None:
    """torch's encoder has a fused path that reads its layers' weights instead of calling them."""
    for part in model.modules():
        is_encoder = isinstance(part, torch.nn.TransformerEncoder)
        is_layer = isinstance(part, torch.nn.TransformerEncoderLayer)
        if (is_encoder or is_layer) and any(isinstance(m, Layer) for m in part.modules()):
            setattr(part, "use_nested_tensor" if is_encoder else "activation_relu_or_gelu", False)
