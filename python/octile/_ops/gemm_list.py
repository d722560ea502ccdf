"""Many separately allocated products in one launch."""

from collections.abc import Sequence
from typing import Any, cast

from octile._frameworks import DType, Tensor
from octile._operands import Operand, OutScales, Quantized
from octile._ops.gemm import new_product, refuse_accumulating
from octile._runtime.operation import operation
from octile._runtime.prepared import preparing

__all__ = ["GemmList", "gemm_list"]


@operation
def gemm_list(
    a: Sequence[Operand],
    b: Sequence[Operand],
    bias: Sequence[Tensor | None] | None = None,
    out: Sequence[Tensor] | None = None,
    out_dtype: DType | None = None,
    accumulate: bool = False,
    *,
    out_scale: OutScales = None,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    pdl: bool = True,
) -> list[Tensor]:
    """Returns each `a[i] @ b[i].T`, from one launch.

    The problems' shapes and strides may all differ. Their data have one type: e4m3, or bfloat16 or
    float16 without scales. `bias` and `out` are lists, and `out_scale` may be one. The other
    arguments are as in `gemm`.
    """
    refuse_accumulating("gemm_list", accumulate and len(a) > 0)
    if cast(object, out_dtype) is Quantized:
        raise ValueError("gemm_list: out_dtype is Quantized, which only gemm and grouped_gemm give")
    return [new_product(left, right, out_dtype) for left, right in zip(a, b, strict=True)]


_prepare = preparing(gemm_list, "prepare_list")


class GemmList:
    """A prepared `gemm_list`, which takes the same arguments and can be run many times.

    The list keeps its tensors alive. It is prepared on the current stream, so another stream must
    wait for that one before running it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._call = _prepare(*args, **kwargs)

    def run(self) -> list[Tensor]:
        """Computes every product from what the tensors hold now, and returns the outputs."""
        outputs: list[Tensor] = self._call.run()
        return outputs
