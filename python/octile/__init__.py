"""Block-scaled FP8 matrix products for NVIDIA Hopper."""

import importlib as _importlib
import typing as _typing

from octile._operands import Choices as Choices
from octile._operands import Gate as Gate
from octile._operands import GateGradients as GateGradients
from octile._operands import Quantized as Quantized
from octile._operands import QuantizedGradient as QuantizedGradient
from octile._operands import RoutedTokens as RoutedTokens
from octile._operands import SortedChoices as SortedChoices
from octile._ops.fused import *  # noqa: F403
from octile._ops.gemm import *  # noqa: F403
from octile._ops.gemm_list import *  # noqa: F403
from octile._ops.gradients import *  # noqa: F403
from octile._ops.moe import *  # noqa: F403
from octile._ops.quantize import *  # noqa: F403
from octile._runtime.native import build_info as _build_info

__version__ = _build_info().version

if not _typing.TYPE_CHECKING:  # which would take a computed list for an empty one
    __all__ = [name for name in dir() if not name.startswith("_")]


def __getattr__(name: str) -> _typing.Any:
    """Loads `nn`, `compat`, `convert` and `tune` on first use, since only they need torch."""
    if name in ("compat", "nn"):
        return _importlib.import_module(f"octile.{name}")
    if name == "convert":
        return _importlib.import_module("octile.nn").convert
    if name == "tune":
        return _importlib.import_module("octile._tune.api").tune
    raise AttributeError(f"module 'octile' has no attribute {name!r}")
