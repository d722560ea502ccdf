"""Gives the name `deep_gemm` to Octile's layer."""

import importlib
import sys
from importlib.machinery import ModuleSpec

from octile.compat._real_deep_gemm import LAYER, NAME, Alias, is_importing, set_aside


def find_spec(name: str) -> ModuleSpec | None:
    """Also called by the finder in octile_deep_gemm.pth."""
    if is_importing() or name.partition(".")[0] != NAME:
        return None
    in_layer = LAYER + name.removeprefix(NAME)
    try:
        return ModuleSpec(name, Alias(importlib.import_module(in_layer)))
    except ModuleNotFoundError as error:
        if error.name != in_layer:
            raise
    return None


class OctileFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return find_spec(name)


def install() -> None:
    """Makes `import deep_gemm`, submodules included, give `octile.compat.deep_gemm`.

    It holds for this process and its forks. For other processes, set `OCTILE_REPLACE_DEEP_GEMM=1`.
    Modules that have imported a real DeepGEMM already keep it.
    """
    set_aside()
    if not any(isinstance(finder, OctileFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, OctileFinder())
