"""Decides whether Octile or a real DeepGEMM serves a call."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from octile._runtime import native
from octile._runtime.visibility import is_compiling
from octile.compat.deep_gemm._fallback import constant_when_compiled, real_function, why_not_real

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]

_PACKED_FP4 = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


class Unserved(Exception):
    """Says what a call asks for that Octile does not have. Nothing has been written."""


@functools.cache
def foreign_gpus() -> dict[int, str]:
    """The names of those that are not Hoppers."""
    return {index: gpu.name for index, gpu in enumerate(native.gpus()) if not gpu.supported}


@constant_when_compiled
def _foreign_gpu(index: int) -> str:
    return foreign_gpus().get(index, "")


def _obstacle_in(name: str, value: object) -> str:
    """What makes a tensor, or a pair, one that only a real DeepGEMM could take."""
    if isinstance(value, (tuple, list)) and len(value) == 2 and isinstance(value[0], Tensor):
        value, scales = value
        if name == "d":
            return "d is a pair, which asks for a quantized output"
        if value.dtype in _PACKED_FP4:
            return f"{name} has dtype {value.dtype}, which is FP4 and not float8_e4m3fn"
        if isinstance(scales, Tensor) and scales.dtype == torch.int32:
            return f"{name}'s scales are packed in int32, and not float32 or float8_e8m0fnu"
    if isinstance(value, Tensor) and value.is_cuda and (gpu := _foreign_gpu(value.device.index)):
        return f"{name} is on {value.device} ({gpu}), which is not a Hopper GPU"
    return ""


def refuse_obstacles(**arguments: object) -> None:
    for name, value in arguments.items():
        if cause := _obstacle_in(name, value):
            raise Unserved(cause)


class _Route:
    """One of the layer's calls, under `spellings[0]`."""

    def __init__(self, function: Callable[..., Any], spellings: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        self._spellings = spellings
        self._keywords = tuple(parameters)
        self._positions = tuple(
            name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY
        )
        self.has_handed_over = False

    def _unknown_argument(self, args: _Args, kwargs: _Kwargs) -> str:
        if len(args) > len(self._positions):
            return f"got {len(args)} positional arguments, which is over {len(self._positions)}"
        unknown = [name for name in kwargs if name not in self._keywords]
        return f"got the unknown argument {' and '.join(unknown)}" if unknown else ""

    def obstacle(self, args: _Args, kwargs: _Kwargs) -> str:
        if cause := self._unknown_argument(args, kwargs):
            return cause
        for name, value in (*zip(self._positions, args, strict=False), *kwargs.items()):
            if cause := _obstacle_in(name, value):
                return cause
        return ""

    def put_name_in(self, error: Exception) -> None:
        """In place of that of the operation beneath, if any."""
        if type(error) in (TypeError, ValueError):
            error.args = (re.sub(r"^(\w+: )?", f"{self._spellings[0]}: ", str(error), count=1),)

    def hand_over(self, cause: str, args: _Args, kwargs: _Kwargs) -> Any:
        real = real_function(self._spellings)
        if real is None:
            error = TypeError if self._unknown_argument(args, kwargs) else ValueError
            raise error(
                f"{self._spellings[0]}: {cause}. Octile cannot serve that, and {why_not_real()}"
            )
        if not is_compiling():
            self.has_handed_over = True
        return real(*args, **kwargs)


def serving(function: _Function, *spellings: str) -> _Function:
    """Hands what `function` cannot serve to a real DeepGEMM, and names the call in its errors.

    `spellings` are the call's name, by default the function's, and then any that mean the same.
    """
    spellings = spellings or (function.__name__,)
    route = _Route(function, spellings)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            # Looking for obstacles would add a third to the host time, so it waits for a refusal.
            # But a compiler never gets that far, and a refusal is too slow to repeat.
            if (is_compiling() or route.has_handed_over) and (
                cause := route.obstacle(args, kwargs)
            ):
                raise Unserved(cause)
            return function(*args, **kwargs) if kwargs else function(*args)
        except Unserved as error:
            cause = error.args[0]
        except Exception as error:
            if is_compiling():
                raise
            if not (cause := route.obstacle(args, kwargs)):
                route.put_name_in(error)
                raise
        return route.hand_over(cause, args, kwargs)

    # torch.compile counts its graphs for each code object, and allows only eight.
    call.__code__ = call.__code__.replace(co_name=spellings[0])
    functools.update_wrapper(call, function)
    call.__name__ = call.__qualname__ = spellings[0]
    call.__module__ = "octile.compat.deep_gemm"  # where pickle will find it
    return call  # type: ignore[return-value]


def spelled(function: _Function, *spellings: str) -> tuple[_Function, ...]:
    """`serving`, under each of several names."""
    return tuple(serving(function, name, *spellings) for name in spellings)
