"""Finds the names that the layer lacks in a real DeepGEMM, which is loaded only for that."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from octile.compat._redirect import import_real

_real: ModuleType | None = None
_settings_so_far: dict[str, object] = {}


def _apply(real: ModuleType, setter: str, value: object) -> None:
    if hasattr(real, setter):
        getattr(real, setter)(value)


def pass_on(setter: str, value: object) -> None:
    """Calls the real DeepGEMM's `setter`, now or when it is loaded."""
    if _real is not None:
        _apply(_real, setter, value)
    _settings_so_far[setter] = value


@functools.cache
def _load() -> Exception | None:
    """Returns what went wrong. Engines probe for many names, so it is tried only once."""
    global _real
    try:
        real = import_real()
    except Exception as error:  # DeepGEMM asserts on import, for example without a CUDA toolkit.
        return error
    for setter, value in _settings_so_far.items():
        _apply(real, setter, value)
    _real = real
    return None


def _explain(name: str, failure: Exception | None) -> str:
    lacking = f"deep_gemm{name} is not part of Octile's DeepGEMM layer"
    if failure is None:
        return f"{lacking}, nor of the installed DeepGEMM; install a DeepGEMM that has it"
    if isinstance(failure, ModuleNotFoundError) and failure.name == "deep_gemm":
        return f"{lacking}, and no real DeepGEMM is installed to provide it; install one"
    return f"{lacking}, and the real DeepGEMM failed to import ({failure!r}); repair it"


def real_module(submodule: str) -> ModuleType:
    failure = _load()
    if failure is None:
        try:
            return import_real(submodule)
        except ModuleNotFoundError as error:
            if not (error.name or "").endswith(submodule):
                raise
    raise ModuleNotFoundError(_explain(submodule, failure), name=f"deep_gemm{submodule}")


def forwarder(namespace: dict[str, Any]) -> Callable[[str], Any]:
    """The `__getattr__` for the layer's module whose globals are `namespace`."""
    submodule = namespace["__name__"].removeprefix("octile.compat.deep_gemm")

    def forward(name: str) -> Any:
        # Tools that inspect every module ask for such names, and must not load DeepGEMM.
        if name.startswith("__"):
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        try:
            namespace[name] = getattr(real_module(submodule), name)
        except (AttributeError, ModuleNotFoundError):
            failure = _load()
            raise AttributeError(_explain(f"{submodule}.{name}", failure)) from failure
        return namespace[name]

    return forward
