"""Gives a module that has a fused path a class with that path, derived from its own.

The class has the same name, since transformers and accelerate find modules by that. A method on the
instance would not do: a shallow copy would go on calling the original module.
"""

import functools
import inspect
import itertools
from typing import Any

from torch.nn import Module

from octile._runtime.visibility import is_compiling
from octile.nn._fusion.calls import is_plain_call, may_share, run_fused
from octile.nn._fusion.gated import find_gated_mlp
from octile.nn._fusion.sharing import find_sharing
from octile.nn._linear import Dense
from octile.nn._shared_input import SharedInput

# A class with one of these, such as FSDP's wrapper, has its own ideas of subclasses and copies.
_SPECIAL = {
    "__deepcopy__", "__getstate__", "__init_subclass__", "__reduce__", "__reduce_ex__",
    "__setstate__",
}  # fmt: skip


def fuse(model: Module) -> None:
    for module in model.modules():
        cls = vars(type(module)).get("_unfused_class", type(module))
        layers = _layers(module)
        if len(layers) < 2 or any(_SPECIAL & {*vars(base)} for base in _own_bases(cls)):
            continue
        sharing, mlp = find_sharing(cls.forward), find_gated_mlp(module, layers)
        if mlp is not None or (sharing is not None and set(sharing.readers) & set(layers)):
            module.__class__ = _fused_class(cls, cls.forward)
            vars(module)["_gated_mlp"] = mlp


def _own_bases(cls: type) -> set[type]:
    return set(cls.__mro__) - {Module, object}


def _layers(module: Module) -> list[str]:
    """Adapters count, since merging them leaves the layer in their place."""
    return [
        name
        for name, child in module.named_children()
        if isinstance(child._modules.get("base_layer", child), Dense)
    ]


@functools.cache
def _fused_class(original: Any, examined: Any) -> Any:
    """`examined` is the class's forward method, which other code may replace later."""
    sharing = find_sharing(examined)
    argument = next(itertools.islice(inspect.signature(examined).parameters, 1, None), "")

    @functools.wraps(examined)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get(argument)
        if original.forward is examined and is_plain_call(x):
            # The compiler fuses an activation itself.
            mlp = None if is_compiling() else self._gated_mlp
            is_alone = len(args) + len(kwargs) == 1
            if mlp is not None and is_alone and (y := run_fused(self, mlp, x)) is not None:
                return y
            if sharing is not None and may_share(self, sharing):
                if args:
                    args = SharedInput(x), *args[1:]
                else:
                    kwargs[argument] = SharedInput(x)
        return original.forward(self, *args, **kwargs)

    def reduce(self: Module, protocol: int) -> Any:
        state = self.__getstate__()
        state.pop("_gated_mlp", None)
        return _blank, (original,), state

    def restore(self: Module, state: dict[str, Any]) -> None:
        """What was found is not stored, since the process that loads may have other code."""
        original.__setstate__(self, state)
        # In a cycle of references, a child may still be empty.
        if all(vars(child) for child in self.children()):
            vars(self)["_gated_mlp"] = find_gated_mlp(self, _layers(self))

    members = {
        "forward": forward,
        "_unfused_class": original,
        "_gated_mlp": None,
        "__reduce_ex__": reduce,
        "__setstate__": restore,
        **{name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    return type(original)(original.__name__, (original,), members)


def _blank(original: Any) -> Any:
    """pickle would find the original class under the derived one's name."""
    return object.__new__(_fused_class(original, original.forward))
