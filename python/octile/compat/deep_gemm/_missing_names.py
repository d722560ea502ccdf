"""Makes the names and submodules that the layer lacks those of a real DeepGEMM."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from octile.compat._real_deep_gemm import LAYER, NAME, Alias
from octile.compat.deep_gemm import _epilogues
from octile.compat.deep_gemm._fallback import load_failure, real_module, why_not_real

# A real DeepGEMM's come first: its own calls need its own epilogues, and programs read the version
# to learn which of those calls they may make.
_STAND_INS = {".epilogue": _epilogues, ".__version__": "2.9.4"}
_MISSING = object()

_borrowed: set[str] = set()


def _explain(path: str) -> str:
    return f"{NAME}{path} is not part of Octile's DeepGEMM layer, and {why_not_real()}"


def _find(path: str) -> Any:
    """`path` is, for example, ".utils.init_dist"."""
    submodule, _, name = path.rpartition(".")
    real = real_module(submodule)
    return getattr(real, name) if real and hasattr(real, name) else _STAND_INS.get(path, _MISSING)


def forwarder(namespace: dict[str, Any]) -> Callable[[str], Any]:
    """The `__getattr__` for the layer's module whose globals are `namespace`."""

    def forward(name: str) -> Any:
        path = f"{namespace['__name__'].removeprefix(LAYER)}.{name}"
        # Tools that inspect every module ask for such names, and must not load DeepGEMM.
        if name.startswith("__") and path not in _STAND_INS:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        value = _find(path)
        if value is _MISSING:
            raise AttributeError(_explain(path)) from load_failure()
        if load_failure() is None:  # or a real one may yet come, with vLLM
            namespace[name] = value
            _borrowed.add(path)
        return value

    return forward


class _LayerModule(ModuleType):
    @property
    def __all__(self) -> list[str]:
        real = real_module(self.__name__.removeprefix(LAYER))
        public = [name for name in dir(real) if not name.startswith("_")]
        return list(dict.fromkeys([*vars(self)["__all__"], *getattr(real, "__all__", public)]))

    def __setattr__(self, name: str, value: object) -> None:
        # The import system binds each submodule, and would hide a function of the same name.
        if sys.modules.get(f"{self.__name__}.{name}", _MISSING) is value:
            return
        submodule = self.__name__.removeprefix(LAYER)
        # Engines patch DeepGEMM's helpers, for its own code to call.
        if f"{submodule}.{name}" in _borrowed:
            setattr(real_module(submodule), name, value)
        super().__setattr__(name, value)


class _SubmoduleFinder:
    """Programs also import submodules by the package's `__name__`, which is the layer's."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{LAYER}."):
            return None
        submodule = name.removeprefix(LAYER)
        real: object = real_module(submodule)
        if isinstance(module := real or _find(submodule), ModuleType):
            return ModuleSpec(name, Alias(module))
        if real is not None:  # SGLang's lets `import deep_gemm.name` reach a function
            parent, _, function = name.rpartition(".")
            return ModuleSpec(name, Alias(getattr(sys.modules[parent], function)))
        if load_failure() is None:
            return None
        raise ModuleNotFoundError(_explain(submodule), name=NAME + submodule)


def open_to_real(*modules: ModuleType) -> None:
    """Comes after the layer has imported all its own modules."""
    for module in modules:
        module.__class__ = _LayerModule
    sys.meta_path.insert(0, _SubmoduleFinder())
