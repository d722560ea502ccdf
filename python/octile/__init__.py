"""Block-scaled FP8 matrix products for NVIDIA Hopper."""

import importlib as _importlib
import typing as _typing

from octile._operands import Gate, Quantized, RoutedTokens
from octile._ops.gemm import gemm, grouped_gemm, grouped_wgrad
from octile._ops.gemm_list import GemmList, gemm_list
from octile._ops.moe import moe, moe_combine, moe_route
from octile._ops.quantize import dequantize, quantize, quantize_transposed, quantize_with_transpose
from octile._runtime.native import build_info as _build_info

__version__ = _build_info().version

__all__ = [
    "Gate",
    "GemmList",
    "Quantized",
    "RoutedTokens",
    "dequantize",
    "gemm",
    "gemm_list",
    "grouped_gemm",
    "grouped_wgrad",
    "moe",
    "moe_combine",
    "moe_route",
    "quantize",
    "quantize_transposed",
    "quantize_with_transpose",
]


def __getattr__(name: str) -> _typing.Any:
    """Loads `nn`, `compat`, `convert` and `tune` on first use, since only they need torch."""
    if name in ("compat", "nn"):
        return _importlib.import_module(f"octile.{name}")
    if name == "convert":
        return _importlib.import_module("octile.nn").convert
    if name == "tune":
        return _importlib.import_module("octile._tune.api").tune
    raise AttributeError(f"module 'octile' has no attribute {name!r}")
