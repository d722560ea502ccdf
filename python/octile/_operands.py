"""What the operations take and return."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from octile._frameworks import Tensor

BLOCK = 128
ROW_BLOCK = (1, BLOCK)


class Quantized(NamedTuple):
    """e4m3 data, and the scales that multiply them."""

    data: Tensor
    scales: Tensor


class Gate(NamedTuple):
    """An activation of a product's two halves, `g` and `u`. `Gate()` is SwiGLU.

    Attributes:
        limit: First caps `g` above, and `u` on both sides.
        activation: "silu" is `g * sigmoid(alpha * g) * (u + beta)`. "gelu_tanh" is
            `gelu(g) * (u + beta)`, with GELU in its tanh form. "relu2" is `max(g, 0) ** 2`: there
            is no `u`, so the weights have N rows and not 2N.
        quantized_apart: Whether gate and up each have 128x128 blocks of their own, rather than
            those of one matrix. It is needed where `N % 128 > 64`, since the scales then have the
            same shape either way.
    """

    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    activation: str = "silu"
    quantized_apart: bool | None = None


SWIGLU = Gate()


class RoutedTokens(NamedTuple):
    """Tokens sorted by expert, with a row for each of their choices."""

    tokens: Quantized
    """`[T * top_k, H]`. Dropped choices leave rows unused, after the last expert's."""
    offsets: Tensor
    """int32 `[E]`: each expert's end row, for `grouped_gemm`."""
    rows: Tensor
    """int32 `[T, top_k]`: each choice's row, or -1 if it was dropped, for `moe_combine`."""


class SortedChoices(NamedTuple):
    """Which row each choice gets, and which token each row reads."""

    offsets: Tensor
    """As in `RoutedTokens`. So is `rows`."""
    rows: Tensor
    tokens: Tensor
    """int32 `[T * top_k]`: each row's token, or -1 if it is unused, for `grouped_gemm`."""


class Choices(NamedTuple):
    """Each token's experts and their weights, in the order in which `moe` takes them."""

    ids: Tensor
    """int32 `[T, top_k + shared_experts]`."""
    weights: Tensor
    """Of the same shape."""


class QuantizedGradient(NamedTuple):
    """A gradient `[R, N]` as a layer's backward pass takes it. In `out`, None skips a part."""

    direct: Quantized | None
    """As `quantize` gives it, for the input's gradient."""
    transposed: Quantized | None
    """As `quantize_transposed` gives it, for the weight's gradient."""
    column_sums: Tensor | None
    """`[N]`, or `[G, N]` with offsets: the bias's gradient."""


class GateGradients(NamedTuple):
    """What the backward pass through an activation gives. In `out`, None skips a part."""

    x_grad: QuantizedGradient
    """The gradient of the activation's input."""
    activation: Quantized | None
    """The weighted activation as `quantize_transposed` gives it, for the next weight's gradient."""
    dots: Tensor | None
    """float32 `[R, N / 128]`. A row's sum is the gradient of its weight."""


Pair = tuple[Tensor, Tensor]
Operand = Tensor | tuple[Tensor, Tensor | None]
"""A `(data, scales)` pair. A tensor alone has no scales."""
Block = tuple[int, int]
"""The rows and the columns that one scale covers."""
HeadSplits = tuple[int, int, int]
OutScale = float | Tensor | None
OutScales = float | Tensor | Sequence[float | Tensor | None] | None

if TYPE_CHECKING:
    import typing_extensions

    Out = typing_extensions.TypeVar("Out", bound=Tensor | Quantized, default=Tensor)
else:
    Out = TypeVar("Out")


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def data_of(operand: Operand) -> Tensor:
    return operand[0] if isinstance(operand, (tuple, list)) else operand
