"""Sends an operation straight to the library or, while torch traces it, to its registered op."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from octile._calls import FUNCTIONS, prepare_list, run_with_scratch
from octile._runtime.frameworks import HAS_TORCH, Tensor, empty

if TYPE_CHECKING or HAS_TORCH:
    from torch.compiler import is_dynamo_compiling
    from torch.nn import Parameter

    from octile._runtime.torch_ops import call_list_op, call_op
else:
    Parameter = Tensor

    def is_dynamo_compiling():
        return False


def _is_traced(tensor: object) -> bool:
    """Other subclasses, such as fake tensors, may have no memory of their own."""
    return is_dynamo_compiling() or (
        isinstance(tensor, Tensor) and type(tensor) not in (Tensor, Parameter)
    )


def dispatch(name: str, *arguments: Any) -> None:
    """`arguments` are the library's, and start with a tensor."""
    first = arguments[0]
    if type(first) is Tensor and not is_dynamo_compiling():
        # This is run_with_scratch, written out because every eager call passes here.
        if needed := FUNCTIONS[name](*arguments):
            FUNCTIONS[name](*arguments, empty(first, (needed,), "scratch"))
    elif _is_traced(first):
        call_op(name, arguments)
    else:
        run_with_scratch(FUNCTIONS[name], arguments)


def dispatch_list(problems: Sequence[Sequence[Any]], options: Sequence[object]) -> None:
    if not _is_traced(problems[0][0] if problems else None):
        prepare_list(problems, options).run()
    elif problems:
        call_list_op(problems, options)
