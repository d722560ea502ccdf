"""Gives the name `deep_gemm` to Octile's layer, and keeps a real DeepGEMM reachable behind it."""

import importlib
import importlib.abc
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType

_NAME = "deep_gemm"
_LAYER = "octile.compat.deep_gemm"
_LAYER_SUBMODULES = ("", ".testing", ".utils", ".utils.layout", ".utils.math")
_IN_VLLM = "vllm.third_party.deep_gemm"

_real_modules: dict[str, ModuleType] = {}
_swap_lock = threading.RLock()
_importing_real = False


def _take_modules() -> dict[str, ModuleType]:
    """Removes `deep_gemm` and its submodules from `sys.modules`, and returns them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == _NAME]
    return {name: sys.modules.pop(name) for name in names}


def _is_layer(module: ModuleType | None) -> bool:
    return getattr(module, "__name__", None) == _LAYER


def _is_redirected() -> bool:
    finders = (type(finder).__name__ for finder in sys.meta_path)
    return _is_layer(sys.modules.get(_NAME)) or "OctileFinder" in finders


def _import_past_the_layer(name: str) -> ModuleType:
    # The real package gets its own name back while it loads, since it may import itself by it.
    global _importing_real
    with _swap_lock:
        if not _is_redirected():
            return importlib.import_module(name)
        redirected = _take_modules()
        sys.modules.update(_real_modules)
        _importing_real = True
        try:
            return importlib.import_module(name)
        finally:
            _importing_real = False
            _real_modules.update(_take_modules())
            sys.modules.update(redirected)


def import_real(submodule: str = "") -> ModuleType:
    """Imports the real DeepGEMM, or a `submodule` such as ".utils". vLLM's own copy will do."""
    try:
        return _import_past_the_layer(_NAME + submodule)
    except ModuleNotFoundError as error:
        if error.name != _NAME or "vllm" not in sys.modules:
            raise
    return importlib.import_module(_IN_VLLM + submodule)


class _Alias(importlib.abc.Loader):
    """Loads a module by putting one that exists already in its place."""

    def __init__(self, target: ModuleType) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._target


def find_spec(name: str) -> ModuleSpec | None:
    """Also called by the finder in octile_deep_gemm.pth."""
    if _importing_real or name.partition(".")[0] != _NAME:
        return None
    submodule = name.removeprefix(_NAME)
    if submodule in _LAYER_SUBMODULES:
        return ModuleSpec(name, _Alias(importlib.import_module(_LAYER + submodule)))
    from octile.compat.deep_gemm._fallback import real_module

    return ModuleSpec(name, _Alias(real_module(submodule)))


class OctileFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return find_spec(name)


def install() -> None:
    """Makes `import deep_gemm`, submodules included, give `octile.compat.deep_gemm`.

    It holds for this process and its forks. For other processes, set `OCTILE_REPLACE_DEEP_GEMM=1`.
    Modules that have imported a real DeepGEMM already keep it.
    """
    with _swap_lock:
        if not _is_layer(sys.modules.get(_NAME)):
            _real_modules.update(_take_modules())
        if not any(isinstance(finder, OctileFinder) for finder in sys.meta_path):
            sys.meta_path.insert(0, OctileFinder())
