"""The gated activation, and the quantized output that may follow it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from octile._operands import BLOCK, Quantized, ceil_div, require_tensor, split
from octile._runtime.frameworks import Tensor, empty


class Gate(NamedTuple):
    """`g * sigmoid(alpha * g) * (u + beta)`. `Gate()` is SwiGLU.

    `limit` first caps `g` above, and `u` on both sides.
    """

    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


def gate_arguments(call: str, gate: Gate) -> tuple[float, float, float]:
    if not isinstance(gate, Gate):
        raise TypeError(f"{call}: gate is {gate!r}; it must be an octile.Gate, such as Gate()")
    return gate.alpha, gate.beta, math.inf if gate.limit is None else gate.limit


def wants_quantized(out: object, out_dtype: object) -> bool:
    return out_dtype is Quantized or isinstance(out, tuple)


def quantized_output(
    call: str, like: Tensor, shape: Sequence[int], out: Any, out_dtype: object
) -> Quantized:
    """`out` as a pair, or a new one with 1x128 scales."""
    if out_dtype is not None and out_dtype is not Quantized:
        raise ValueError(f"{call}: out is a pair but out_dtype is {out_dtype}; drop one")
    if out is None:
        blocks = (*shape[:-1], ceil_div(shape[-1], BLOCK))
        return Quantized(empty(like, shape, "fp8"), empty(like, blocks, "scales"))
    data, scales = split(call, "out", out)
    return Quantized(data, require_tensor(call, "out's scales", scales))
