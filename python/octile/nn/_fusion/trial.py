"""Runs a module's method on a stand-in, to learn all that its result relies on."""

import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module, functional

Read = Callable[[str], object]
"""Gives an attribute of `self`."""


class RefusedError(Exception):
    """The method does something that a fused path could not repeat, or could not see change."""


def is_bare(module: Module | None) -> bool:
    """Whether a call of it is its class's forward method and nothing else."""
    return (
        module is not None
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and "forward" not in module.__dict__
        and module._compiled_call_impl is None
        and type(module).__call__ is Module.__call__
    )


class Reliance(NamedTuple):
    children: dict[str, tuple[Module, object]]
    """Those that the method calls, each with its class's forward method."""
    settings: dict[tuple[str, str], object]
    """The attributes that it reads, by child and name. The module itself is the child ""."""
    reads_mode: bool
    """Whether it asks if it is training, as dropout does. It was told no."""

    def holds_for(self, module: Module) -> bool:
        children: Any = module._modules
        if self.reads_mode and module.training:
            return False
        for name, (child, forward) in self.children.items():
            is_same = children.get(name) is child and type(child).forward is forward
            if not is_same or (self.reads_mode and child.training) or not is_bare(child):
                return False
        return all(
            _is_same(getattr(children[name] if name else module, attribute, ...), value)
            for (name, attribute), value in self.settings.items()
        )


def _is_same(now: object, then: object) -> bool:
    if isinstance(then, (int, float, str)):  # pickle makes other objects of these
        return isinstance(now, (int, float, str)) and now == then
    if isinstance(then, functools.partial) and isinstance(now, functools.partial):
        # To torch.compile, no two are the same object.
        return now.func is then.func and (now.args, now.keywords) == (then.args, then.keywords)
    return now is then


class Trial:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._children: dict[str, tuple[Module, object]] = {}
        self._settings: dict[tuple[str, str], object] = {}
        self._reads_mode = False

    def read(self, name: str) -> Any:
        """A child comes as its forward method on a stand-in, so none of its hooks runs."""
        if (child := self._module._modules.get(name)) is None:
            return self._setting("", self._module, name)
        self._children[name] = child, type(child).forward
        read = functools.partial(self._setting, name, child)
        return functools.partial(run, own_forward(child), read)

    def reliance(self) -> Reliance:
        return Reliance(self._children, self._settings, self._reads_mode)

    def _setting(self, child: str, owner: Module, name: str) -> object:
        if name == "training":
            self._reads_mode = True
            return False
        if not _is_constant(value := getattr(owner, name)):
            raise RefusedError
        self._settings[child, name] = value
        return value


class _StandIn:
    """Takes the place of `self`, so that a method can read and write nothing unnoticed."""

    def __init__(self, read: Read) -> None:
        object.__setattr__(self, "read", read)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)

    def __setattr__(self, name: str, value: object) -> None:
        raise RefusedError


def home_of(function: object) -> str:
    """The module that defined it. `functools.wraps` disguises `__module__`, but not this."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def own_forward(module: Module) -> Any:
    return getattr(type(module), "_unfused_class", type(module)).forward


def run(method: Any, read: Read, x: object, /) -> Any:
    if not _is_self_contained(method):
        raise RefusedError
    return method(_StandIn(read), x)


def _is_constant(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return all(map(_is_constant, (value.func, *value.args, *value.keywords.values())))
    if isinstance(value, types.FunctionType):
        return value.__globals__ is vars(functional) or _is_self_contained(value)
    return isinstance(value, (types.NoneType, int, float, str, types.BuiltinFunctionType))


def _is_self_contained(function: Any) -> bool:
    """A variable outside the module could change unnoticed, or collect the activations."""
    code = list(dis.get_instructions(function))
    outer = [function.__globals__.get(each.argval) for each in code if "GLOBAL" in each.opname]
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return (
        not function.__closure__
        and not any(map(inspect.iscode, function.__code__.co_consts))
        and all(map(inspect.ismodule, outer))
        and all(map(_is_constant, defaults))
        # A scope, such as autocast's, would not reach the fused products.
        and not any("WITH" in each.opname.split("_") for each in code)
    )
