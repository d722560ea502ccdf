"""Turns a model's own modules into Octile's layers, in place.

The object stays the same, and so do its hooks and every reference to it. It also stays an instance
of its class, which is how transformers initializes it and how PEFT adapts it.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from octile.nn._fusion.trial import home_of
from octile.nn._layer import Layer
from octile.nn._linear import Dense, Linear
from octile.nn._model_experts import ModelExperts, expert_formats, expert_obstacle, is_expert_block
from octile.nn._weights.format import E4M3, WEIGHT_BLOCK, Format

# By name, so that transformers is never imported. A subclass may compute something else.
_DENSE = {
    "torch.nn.modules.linear.Linear": Format(),
    "transformers.integrations.finegrained_fp8.FP8Linear": Format(),
    "transformers.models.falcon.modeling_falcon.FalconLinear": Format(),
    "transformers.pytorch_utils.Conv1D": Format(transposed=True),
}


def own_class(module: Module) -> type[Module]:
    """`fully_shard` gives a module a class that derives from a wrapper and from its own."""
    cls = type(module)
    return cls.__bases__[1] if hasattr(cls, "_orig_cls_mro_index") else cls


def formats_of(module: Module) -> dict[str, Format] | None:
    """The weights of a module that a layer can stand in for."""
    if isinstance(module, Layer):
        return dict(module._formats)
    if is_expert_block(module):
        return expert_formats(module)
    cls = own_class(module)
    format = _DENSE.get(f"{cls.__module__}.{cls.__qualname__}")
    return None if format is None else {"weight": format}


def obstacle(module: Module) -> str | None:
    """Why a module that has `formats_of` must be left all the same."""
    weights = [module._parameters.get(name) for name in formats_of(module) or ()]
    if any(weight is None or torch.nn.parameter.is_lazy(weight) for weight in weights):
        return "its weight is computed, as after pruning"
    if isinstance(module, Layer):
        return None
    cls = own_class(module)
    if is_expert_block(module):
        if reason := expert_obstacle(module, cls):
            return reason
    elif home_of(cls.forward) != cls.__module__:
        return "its class's forward method has been replaced"
    if any(weight is not None and weight.dtype == E4M3 for weight in weights):
        block, scheme = (
            getattr(module, name, None) for name in ("block_size", "activation_scheme")
        )
        if tuple(block or ()) != WEIGHT_BLOCK or scheme != "dynamic":
            return f"it is in FP8 with blocks {block} and {scheme} activations"
    if "forward" in vars(module) and next(_bound_forwards(module), None) is None:
        return "its forward method has been replaced"
    return None


def adopt(module: Any, formats: dict[str, Format], layer: type[Layer] | None = None) -> Layer:
    """Leaves the weights as they are. With `layer=Layer`, the module keeps its forward method."""
    if isinstance(module, Layer):
        return module
    original, rebinders = own_class(module), list(_bound_forwards(module))
    bases: Any = layer or (ModelExperts if is_expert_block(module) else Dense), original
    cls = _derived_class(*bases)
    if (wrapper := type(module)) is not original:
        members = {"__deepcopy__": vars(wrapper)["__deepcopy__"]}
        cls = type(f"FSDP{cls.__name__}", (wrapper.__bases__[0], cls), members)
    module.__class__ = cls
    for rebind in rebinders:
        rebind(types.MethodType(cls.forward, module))
    module._take_over(formats)
    module._serve_offloaded()
    assert isinstance(module, Layer)
    return module


@functools.cache
def _derived_class(layer: type, original: type) -> type[Layer]:
    if layer is Dense and issubclass(original, torch.nn.Linear):
        if original.__name__ in ("Linear", "FP8Linear"):
            return Linear
        layer = Linear

    def reduce(module: Module, protocol: int) -> Any:
        return _blank, (layer, original), module.__getstate__()

    members = {"__reduce_ex__": reduce, "__repr__": Module.__repr__, "__module__": "octile.nn"}
    members["_original"] = original
    return type(f"Fp8{original.__name__}", (layer, original), members)


def _blank(layer: type, original: type) -> Layer:
    """pickle cannot find a derived class by its name."""
    return object.__new__(_derived_class(layer, original))


def _bound_forwards(module: Module) -> Iterator[Callable[[object], None]]:
    """Yields a setter for each place where a wrapper has kept the class's forward method.

    accelerate keeps it in an attribute. transformers' tensor and expert parallelism keep it in a
    closure, or in an object that a closure holds.
    """
    method, seen = types.MethodType(type(module).forward, module), set()
    own = vars(module)
    pending = [
        (own[name], functools.partial(own.__setitem__, name))
        for name in own
        if name.endswith("forward")
    ]
    while pending:
        value, setter = pending.pop()
        if inspect.ismethod(value) and value == method:
            yield setter
        elif id(value) not in seen and not isinstance(value, (Module, type, types.ModuleType)):
            seen.add(id(value))
            attributes = getattr(value, "__dict__", {})
            pending += [(v, functools.partial(setattr, value, k)) for k, v in attributes.items()]
            for cell in getattr(value, "__closure__", None) or ():
                with contextlib.suppress(ValueError):  # the cell is empty
                    pending.append(
                        (cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
                    )
