"""The steps between a layer's products, each fused with the quantization that follows it."""

from octile._frameworks import Tensor, empty
from octile._operands import BLOCK, SWIGLU, Gate, Pair, Quantized
from octile._ops.gemm import activated_columns
from octile._ops.quantize import new_quantized
from octile._runtime.operation import operation

__all__ = ["add_rms_norm_quantize", "gate_quantize", "rms_norm_quantize"]


@operation
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    out: Pair | None = None,
    pdl: bool = True,
) -> Quantized:
    """Quantizes `x / sqrt(mean(x ** 2) + eps) * weight` in 1x128 blocks, straight from FP32.

    Args:
        x: `[K]`, `[rows, K]` or `[B, rows, K]` in bfloat16, float16 or float32, in any strides.
        weight: `[K]`, of `x`'s type.
        eps: A positive number.

    The other arguments are as in `quantize`.
    """
    return new_quantized(x, x.shape, (1, BLOCK))


@operation
def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    out: tuple[Pair, Tensor] | None = None,
    pdl: bool = True,
) -> tuple[Quantized, Tensor]:
    """Returns `rms_norm_quantize(x + residual, weight, eps)`, and that sum.

    `residual` has `x`'s shape and type. In `out=(pair, sum)`, `sum` may be either input.
    """
    return new_quantized(x, x.shape, (1, BLOCK)), empty(x, x.shape, "output", x.dtype)


@operation
def gate_quantize(
    x: Tensor,
    gate: Gate = SWIGLU,
    *,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    out: Pair | None = None,
    pdl: bool = True,
) -> Quantized:
    """Quantizes the activation of `x` in 1x128 blocks, straight from FP32.

    Each row of `x` holds N gates and then N ups, and the result has N columns. With an activation
    that has no gate, so has `x`. The other arguments are as in `rms_norm_quantize`.
    """
    *leading, columns = x.shape
    return new_quantized(x, (*leading, activated_columns(columns, gate)), (1, BLOCK))
