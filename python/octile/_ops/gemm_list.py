"""Many separately allocated products in one launch."""

from collections.abc import Sequence
from typing import TypeVar

from octile import _limits
from octile._calls import prepare_list
from octile._dispatch import dispatch_list
from octile._operands import Operand, check_out_dtype, new_output, split
from octile._ops.gemm import output_shape
from octile._runtime.frameworks import DType, Tensor

_CALL = "gemm_list"
_Item = TypeVar("_Item")


def _each(name: str, values: Sequence[_Item] | None, count: int) -> Sequence[_Item | None]:
    if values is None:
        return [None] * count
    if not isinstance(values, (list, tuple)) or hasattr(values, "scales"):
        raise TypeError(f"{_CALL}: {name} is a {type(values).__name__}; it must be a list")
    if len(values) != count:
        raise ValueError(f"{_CALL}: {name} has {len(values)} items but a has {count}")
    return values


def _problems(
    a: Sequence[Operand],
    b: Sequence[Operand],
    bias: Sequence[Tensor | None] | None,
    out: Sequence[Tensor] | None,
    out_dtype: DType | None,
    accumulate: bool,
    out_scale: float | Tensor | Sequence[float | Tensor | None] | None,
) -> tuple[list[tuple[object, ...]], list[Tensor]]:
    """Returns the problems as `prepare_list` takes them, and their outputs."""
    count = len(a)
    scales = out_scale if isinstance(out_scale, Sequence) else [out_scale] * count
    problems: list[tuple[object, ...]] = []
    outputs = []
    for a_item, b_item, bias_item, out_item, scale in zip(
        _each("a", a, count), _each("b", b, count), _each("bias", bias, count),
        _each("out", out, count), _each("out_scale", scales, count), strict=True,
    ):  # fmt: skip
        a_data, a_scales = split(_CALL, "an item of a", a_item)
        b_data, b_scales = split(_CALL, "an item of b", b_item)
        result = out_item
        if result is None:
            shape = output_shape(a_data, b_data)
            try:
                result = new_output(_CALL, a_data, shape, out_dtype, accumulate)
            except _limits.ALLOCATION_ERRORS:
                call = f"{_CALL}: problem {len(problems)}"
                _limits.check_product(call, a_data.shape, b_data.shape, is_gated=False)
                raise
        elif out_dtype is not None:
            check_out_dtype(_CALL, result, out_dtype)
        outputs.append(result)
        problems.append((a_data, a_scales, b_data, b_scales, result, bias_item, scale))
    return problems, outputs


class GemmList:
    """A prepared list of products `a[i] @ b[i].T`, which can be run many times.

    The problems' shapes and strides may all differ. Their data have one type: e4m3, or bfloat16 or
    float16 without scales. `bias` and `out` are lists, and `out_scale` may be one. The other
    arguments are as in `gemm`.

    The list keeps its tensors alive. It is prepared on the current stream, so another stream must
    wait for that one before running it.
    """

    def __init__(
        self,
        a: Sequence[Operand],
        b: Sequence[Operand],
        bias: Sequence[Tensor | None] | None = None,
        out: Sequence[Tensor] | None = None,
        out_dtype: DType | None = None,
        accumulate: bool = False,
        *,
        out_scale: float | Tensor | Sequence[float | Tensor | None] | None = None,
        num_sms: int | None = None,
        batch_invariant: bool = False,
        constant_weights: bool = False,
        pdl: bool = True,
    ) -> None:
        problems, self._outputs = _problems(a, b, bias, out, out_dtype, accumulate, out_scale)
        options = (accumulate, num_sms, batch_invariant, constant_weights, pdl)
        self._prepared = prepare_list(problems, options)

    def run(self) -> list[Tensor]:
        """Computes every product from what the tensors hold now, and returns the outputs."""
        self._prepared.run()
        return list(self._outputs)


def gemm_list(
    a: Sequence[Operand],
    b: Sequence[Operand],
    bias: Sequence[Tensor | None] | None = None,
    out: Sequence[Tensor] | None = None,
    out_dtype: DType | None = None,
    accumulate: bool = False,
    *,
    out_scale: float | Tensor | Sequence[float | Tensor | None] | None = None,
    num_sms: int | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    pdl: bool = True,
) -> list[Tensor]:
    """Prepares a `GemmList` and runs it once."""
    problems, outputs = _problems(a, b, bias, out, out_dtype, accumulate, out_scale)
    dispatch_list(problems, (accumulate, num_sms, batch_invariant, constant_weights, pdl))
    return outputs
