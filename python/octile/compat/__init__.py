"""Other libraries' interfaces, as thin layers over Octile's."""

import importlib
from types import ModuleType

from octile.compat._redirect import install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    if name in ("deep_gemm", "flag_gems"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
