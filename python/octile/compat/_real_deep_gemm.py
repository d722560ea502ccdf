"""Imports a real DeepGEMM, even while Octile's layer has its name."""

import importlib
import importlib.abc
import sys
import threading
from types import ModuleType

NAME = "deep_gemm"
LAYER = "octile.compat.deep_gemm"
_IN_VLLM = "vllm.third_party.deep_gemm"

_set_aside: dict[str, ModuleType] = {}
_lock = threading.RLock()
_is_importing = False


class Alias(importlib.abc.Loader):
    """Loads a module by putting one that exists already in its place."""

    def __init__(self, target: ModuleType) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._target


def _take_modules() -> dict[str, ModuleType]:
    """Removes `deep_gemm` and its submodules from `sys.modules`, and returns them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == NAME]
    return {name: sys.modules.pop(name) for name in names}


def _layer_has_the_name() -> bool:
    return getattr(sys.modules.get(NAME), "__name__", None) == LAYER


def set_aside() -> None:
    """Frees the name, if a real DeepGEMM has been imported under it."""
    with _lock:
        if not _layer_has_the_name():
            _set_aside.update(_take_modules())


def is_importing() -> bool:
    return _is_importing


def import_module(name: str) -> ModuleType:
    """The real package gets its own name back while it loads, since it may import itself by it."""
    global _is_importing
    with _lock:
        finders = [type(finder).__name__ for finder in sys.meta_path]
        if not _layer_has_the_name() and "OctileFinder" not in finders:
            return importlib.import_module(name)
        redirected = _take_modules()
        sys.modules.update(_set_aside)
        _is_importing = True
        try:
            return importlib.import_module(name)
        finally:
            _is_importing = False
            _set_aside.update(_take_modules())
            sys.modules.update(redirected)


def import_package(may_be_vllms: bool) -> ModuleType:
    """As vLLM does, takes its copy if no other can be imported."""
    try:
        return import_module(NAME)
    except ImportError as error:
        if not may_be_vllms:
            raise
        try:
            return importlib.import_module(_IN_VLLM)
        except ModuleNotFoundError as second:
            raise (error if _IN_VLLM.startswith(second.name or "?") else second) from None
