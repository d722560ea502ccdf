"""The real DeepGEMM behind the layer. It is loaded only when the layer will not do."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch._library.effects import EffectType

from octile._runtime.visibility import is_compiling
from octile.compat._real_deep_gemm import NAME, import_module, import_package

_Function = TypeVar("_Function", bound=Callable[..., Any])

_real: ModuleType | None = None
_settings_so_far: dict[str, object] = {}


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _apply(real: ModuleType, setter: str, value: object) -> None:
    if hasattr(real, setter):
        getattr(real, setter)(value)


def pass_on(setter: str, value: Any) -> None:
    """Calls the real DeepGEMM's `setter`, now or when it is loaded."""
    if is_compiling():
        numbers = value if isinstance(value, (tuple, list)) else [value]
        _pass_on_when_run(setter, [number + 0 for number in numbers], isinstance(value, bool))
        return
    if _real is not None:
        _apply(_real, setter, value)
    _settings_so_far[setter] = value


@torch.library.custom_op("octile::pass_on_to_deep_gemm", mutates_args=())
def _pass_on_when_run(setter: str, numbers: list[int], is_flag: bool) -> None:
    value = numbers[0] if len(numbers) == 1 else tuple(numbers)
    pass_on(setter, bool(value) if is_flag else value)


_pass_on_when_run.register_fake(lambda setter, numbers, is_flag: None)
_pass_on_when_run.register_effect(EffectType.ORDERED)


@functools.cache
def _try_to_load(may_be_vllms: bool) -> Exception | None:
    """Engines probe for many names, so each place is tried only once."""
    global _real
    try:
        real = import_package(may_be_vllms)
        for setter, value in _settings_so_far.items():
            _apply(real, setter, value)
    except Exception as error:  # DeepGEMM asserts on import, for example without a CUDA toolkit.
        return error
    _real = real
    return None


def load_failure() -> Exception | None:
    return None if _real is not None else _try_to_load("vllm" in sys.modules)


@constant_when_compiled
def why_not_real() -> str:
    """Ends a sentence about something that the layer lacks, and no real DeepGEMM has given."""
    failure = load_failure()
    if failure is None:
        return "the installed DeepGEMM lacks it too; install a DeepGEMM that has it"
    if isinstance(failure, ModuleNotFoundError) and failure.name == NAME:
        return "no real DeepGEMM is installed to provide it; install one"
    return f"the real DeepGEMM failed to load ({failure!r}); repair it"


def real_module(submodule: str = "") -> ModuleType | None:
    """`submodule` is, for example, ".utils"."""
    if load_failure() is not None or _real is None:
        return None
    if not submodule:
        return _real
    name = _real.__name__ + submodule
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    return None


@constant_when_compiled
def _spelling_in_real(spellings: tuple[str, ...]) -> str:
    real = real_module()
    return next((name for name in spellings if hasattr(real, name)), "")


def real_function(spellings: tuple[str, ...]) -> Any:
    """The first of these that the real DeepGEMM has, or None."""
    name = _spelling_in_real(spellings)
    return getattr(_real, name) if name else None
