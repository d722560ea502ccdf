"""The steps between the products of a backward pass, each from one read of its inputs."""

from octile._frameworks import DType, Tensor, empty
from octile._operands import BLOCK, ROW_BLOCK, SWIGLU, Gate, GateGradients, QuantizedGradient
from octile._ops.quantize import new_quantized, new_transposed
from octile._runtime.operation import operation

__all__ = ["gate_backward", "quantize_gradient"]


def new_gradient(
    like: Tensor,
    offsets: Tensor | None,
    direct: bool = True,
    transposed: bool = True,
    column_sums: bool = True,
    sums_dtype: DType | None = None,
) -> QuantizedGradient:
    """The wanted parts, for a gradient of `like`'s shape."""
    _, columns = shape = like.shape
    sums_shape = (columns,) if offsets is None else (offsets.shape[0], columns)
    return QuantizedGradient(
        new_quantized(like, shape, ROW_BLOCK) if direct else None,
        new_transposed(like, shape, ROW_BLOCK, offsets) if transposed else None,
        empty(like, sums_shape, "scales", sums_dtype) if column_sums else None,
    )


def new_dots(grad: Tensor) -> Tensor:
    """With those of one block of columns side by side, they are written in whole lines."""
    rows, columns = grad.shape
    return empty(grad, (columns // BLOCK, rows), "scales").swapaxes(0, 1)


@operation
def quantize_gradient(
    grad: Tensor,
    *,
    offsets: Tensor | None = None,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    out: QuantizedGradient | None = None,
    pdl: bool = True,
) -> QuantizedGradient:
    """Returns `quantize_with_transpose(grad)` for `grad` `[R, N]`, and the sums of its columns.

    The sums are of the unquantized values, in FP32 and in a fixed order. With `offsets`, each group
    has its own. In `out` they may also be bfloat16 or float16.
    """
    return new_gradient(grad, offsets)


@operation
def gate_backward(
    grad: Tensor,
    x: Tensor,
    gate: Gate = SWIGLU,
    *,
    offsets: Tensor | None = None,
    row_weights: Tensor | None = None,
    amax_floor: float = 0.0,
    power_of_two: bool = False,
    out: GateGradients | None = None,
    pdl: bool = True,
) -> GateGradients:
    """The backward pass of `activation(x) * row_weights[:, None]`, whose gradient is `grad`.

    `x`'s gradient and the weighted activation are rounded to `x`'s type, and then quantized and
    summed as by `quantize_gradient`.

    Args:
        grad: `[R, N]` in bfloat16 or float32, in any strides. N is a multiple of 128.
        x: As `gate_quantize` takes it, of `grad`'s type.
        offsets: int32 `[G]` end rows. Later rows are not read. Their results are zeros, or are left
            alone in a given `out`.
        row_weights: float32 `[R]`, by default ones.
    """
    return GateGradients(
        new_gradient(x, offsets),
        new_transposed(grad, grad.shape, ROW_BLOCK, offsets),
        new_dots(grad),
    )
