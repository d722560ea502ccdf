"""The operations beneath the layer's products. src/ffi/deep_gemm.cpp checks their arguments.

`a_block_rows` and `b_block_rows` are the recipe's, or 0 without one. `c` is None if it is `out`.
`layout` is a position in LAYOUTS, which reaches the library sooner than a string.
`settings` come last. They are packed, or None for those in force when a compiled graph runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from octile._operands import HeadSplits, Operand
from octile._runtime.declaration import Declaration
from octile._runtime.kinds import Fields
from octile._runtime.operation import GIVEN, Operation
from octile._runtime.visibility import is_compiling
from octile.compat.deep_gemm import _settings
from octile.compat.deep_gemm._serving import refuse_obstacles

_Function = TypeVar("_Function", bound=Callable[..., Any])

LAYOUTS = ("nt", "nn", "tn", "tt", "bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr")

# What the library may ask for in place of scratch memory, as in src/ffi/deep_gemm.cpp.
_COPY_C, _FLATTEN_DATA = -1, -2


def _with_c_copied(out: Tensor, c: Tensor, *rest: Any) -> Fields:
    out.copy_(c)
    return out, None, *rest


def _flat_groups(data: Tensor, scales: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
    groups = data.view(torch.uint8).split(lengths)
    return torch.cat([group.T.flatten() for group in groups]).view(data.dtype), scales.T


def _with_flat_data(*fields: Any) -> Fields:
    out, c, a, a_scales, b, b_scales, lengths, is_flat, *rest = fields
    if is_flat:
        operands = a.reshape(-1), a_scales, b.reshape(-1), b_scales
    else:
        operands = *_flat_groups(a, a_scales, lengths), *_flat_groups(b, b_scales, lengths)
    return out, c, *operands, lengths, True, *rest


class _Product(Operation):
    """Makes copies only when the library, having checked the call, asks for them. They are inside
    the torch op, so that a compiler cannot put them before the checks."""

    def write(self, outputs: Fields, inputs: Fields) -> None:
        # The call may be to a tracer, and then the library would not get to refuse it.
        fields = dict(zip(self.declaration.input_fields, inputs[:-1], strict=False))
        a, b = (fields["a"], fields["a.scales"]), (fields["b"], fields["b.scales"])
        refuse_obstacles(a=a, b=b, d=outputs[0])
        if is_compiling() and not _settings.settings.were_set_in_a_graph:
            inputs = (*inputs[:-1], None)  # or each change would compile the graph again
        super().write(outputs, inputs)

    def run(self, function: Callable[..., Any], results: int, fields: Fields) -> tuple[Any, Any]:
        if fields[-1] is None:
            fields = (*fields[:-1], _settings.settings.packed)
        self._answer(function, function(results, None, *fields), fields)
        return None, None

    def run_with_scratch(self, size: int, results: int, fields: Fields) -> None:
        self._answer(self._library, size, fields)

    def _answer(self, function: Callable[..., Any], request: int | None, fields: Fields) -> None:
        if request == _COPY_C:
            self.run(function, GIVEN, _with_c_copied(*fields))
        elif request == _FLATTEN_DATA:
            self.run(function, GIVEN, _with_flat_data(*fields))
        elif request:
            function(GIVEN, self._scratch(fields, request), *fields)


def _product(library_name: str) -> Callable[[_Function], _Function]:
    def declare(function: _Function) -> _Function:
        return _Product(Declaration(function), library_name).entry()  # type: ignore[return-value]

    return declare


@_product("fp8_gemm")
def fp8_gemm(
    out: Tensor,
    c: Tensor | None,
    a: Operand,
    b: Operand,
    layout: int,
    accumulate: bool,
    alpha: float,
    a_block_rows: int,
    b_block_rows: int,
    settings: int | None,
) -> None:
    """A dense product, or an einsum's batch of them."""


@_product("fp8_gemm")
def fp8_gemm_skip_head_mid(
    out: Tensor,
    a: Operand,
    b: Operand,
    head_splits: HeadSplits | None,
    a_block_rows: int,
    b_block_rows: int,
    settings: int | None,
) -> None:
    """Leaves a gap in each head."""


@_product("fp8_gemm_contiguous")
def fp8_gemm_contiguous(
    out: Tensor,
    a: Operand,
    b: Operand,
    layout: int,
    grouped_layout: Tensor,
    use_psum_layout: bool,
    ensure_zero_padding: bool,
    expected_m_for_psum_layout: int | None,
    alpha: float,
    a_block_rows: int,
    b_block_rows: int,
    settings: int | None,
) -> None:
    """Groups of `a`'s rows, one after another."""


@_product("fp8_gemm_masked")
def fp8_gemm_masked(
    out: Tensor,
    a: Operand,
    b: Operand,
    masked_m: Tensor,
    expected_m: int | None,
    alpha: float,
    a_block_rows: int,
    b_block_rows: int,
    settings: int | None,
) -> None:
    """Groups of `a`'s rows, each in a matrix of its own."""


@_product("fp8_gemm_k_grouped")
def fp8_gemm_k_grouped(
    out: Tensor,
    c: Tensor | None,
    a: Operand,
    b: Operand,
    ks_cpu: Sequence[int] | None,
    is_flat: bool,
    is_padded: bool,
    grouped_layout: Tensor,
    accumulate: bool,
    alpha: float,
    settings: int | None,
) -> None:
    """`grouped_layout` holds lengths. So does `ks_cpu`, unless each is padded to whole blocks."""
