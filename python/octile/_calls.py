"""Calls into the library, with the scratch memory that it asks for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from octile._runtime.arrays import call_with_arrays
from octile._runtime.frameworks import Tensor, empty
from octile._runtime.native import library

_quantize_with_transpose = library.quantize_with_transpose


def _quantize_transposed(x: object, data: object, scales: object, *options: object) -> None:
    _quantize_with_transpose(x, data, scales, None, *options)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "gemm": library.gemm,
    "gated_gemm": library.gated_gemm,
    "grouped_gemm": library.grouped_gemm,
    "gated_grouped_gemm": library.gated_grouped_gemm,
    "grouped_wgrad": library.grouped_wgrad,
    "moe": library.moe,
    "moe_route": library.moe_route,
    "moe_combine": library.moe_combine,
    "quantize": library.quantize,
    "quantize_transposed": _quantize_transposed,
    "quantize_with_transpose": _quantize_with_transpose,
    "dequantize": library.dequantize,
}


def call(function: Callable[..., Any], like: object, *arguments: object) -> Any:
    """Calls the library with tensors of `like`'s framework."""
    if isinstance(like, Tensor):
        return function(*arguments)
    return call_with_arrays(function, like, *arguments)


def run_with_scratch(function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Calls a function whose first argument is a tensor, again with scratch if it asks for some."""
    like = arguments[0]
    if needed := call(function, like, *arguments):
        call(function, like, *arguments, empty(like, (needed,), "scratch"))


class PreparedList(NamedTuple):
    function: Callable[..., None]
    like: object
    kept_alive: list[object]

    def run(self) -> None:
        call(self.function, self.like, self.like)


def prepare_list(problems: Sequence[Sequence[Any]], options: Sequence[object]) -> PreparedList:
    """A problem is a, a's scales, b, b's scales, out, bias and out_scale. The options are
    accumulate, num_sms, batch_invariant, constant_weights and pdl."""
    accumulate, *execution = options
    arguments: list[object] = [len(problems)]
    for problem in problems:
        arguments += (*problem, accumulate, None)
    arguments += execution
    like: Any = problems[0][0] if problems else None
    prepared = call(library.gemm_list, like, *arguments)
    if isinstance(prepared, int):
        arguments.append(empty(like, (prepared,), "scratch"))
        prepared = call(library.gemm_list, like, *arguments)
    return PreparedList(prepared, like, arguments)
