"""Finds the layers that share a module's input, by reading its forward method.

A trial run would show only one path through the method, and at run time nothing tells whether a
tensor has been written: inference mode, `.data` and custom kernels all leave its version alone.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from octile.nn._fusion.trial import home_of
from octile.nn._shared_input import METADATA

_HARMLESS_METHODS = METADATA | {
    "chunk", "contiguous", "permute", "reshape", "split", "transpose", "unflatten", "view",
}  # fmt: skip
# The homes of the decorators on transformers' attention, which only pass the input on.
_DECORATORS = ("kernels.", "transformers.utils.deprecation")


class Sharing(NamedTuple):
    argument: str
    """The method's first. Apart from its metadata, it is only ever given to `readers`."""
    readers: tuple[str, ...]
    between: tuple[str, ...]
    """The children that work on one reader's result before the next reader runs."""


@functools.cache
def find_sharing(forward: Callable[..., Any]) -> Sharing | None:
    function = _definition(forward)
    if function is None or function.args.posonlyargs or len(function.args.args) < 2:
        return None
    module, argument = (each.arg for each in function.args.args[:2])
    nodes = _while_bound(function.body, argument)

    def child(node: ast.AST) -> str | None:
        """The name in `self.name(one_argument)`."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), name), [_], []) if owner == module:
                return name
        return None

    def reads(node: ast.AST) -> list[ast.Call]:
        calls = (each for each in ast.walk(node) if isinstance(each, ast.Call) and child(each))
        return [call for call in calls if _is_name(call.args[0], argument)]

    every = [each for node in nodes for each in ast.walk(node)]
    readers = [call for node in nodes for call in reads(node)]
    asked = [
        each.value for each in every if isinstance(each, ast.Attribute) and each.attr in METADATA
    ]
    uses = {each for each in every if _is_name(each, argument)}
    if len(readers) < 2 or uses - {*asked, *(call.args[0] for call in readers)}:
        return None

    # From the first reader to the last, nothing may write to a tensor: it could alias the input.
    places = [place for place, node in enumerate(nodes) if reads(node)]
    span = [each for node in nodes[places[0] : places[-1] + 1] for each in ast.walk(node)]
    between = [
        each
        for each in span
        if isinstance(each, ast.Call) and child(each) and _chained(each.args[0], readers)
    ]
    if any(_may_write(each) for each in span if each not in (*readers, *between)):
        return None
    names = (tuple(sorted({str(child(call)) for call in calls})) for calls in (readers, between))
    return Sharing(argument, *names)


def _definition(function: Any) -> ast.FunctionDef | None:
    if not inspect.isfunction(function):
        return None
    if hasattr(function, "__wrapped__"):
        is_known = home_of(function).startswith(_DECORATORS)
        return _definition(function.__wrapped__) if is_known else None
    code = function.__code__
    # A closure may read the input at any later time.
    if set(code.co_varnames[1:2]) & set(code.co_cellvars) or {"locals", "eval"} & {*code.co_names}:
        return None
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    return found if isinstance(found, ast.FunctionDef) and found.name == code.co_name else None


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _while_bound(body: list[ast.stmt], name: str) -> list[ast.AST]:
    """The code up to where `name` is certain to get another value."""
    for place, statement in enumerate(body):
        match statement:
            case ast.Assign([target], value) if _is_name(target, name):
                return [*body[:place], value]
    return [*body]


def _chained(node: ast.AST, readers: list[ast.Call]) -> bool:
    """Whether the value comes from a reader's result, and so has memory of its own."""
    match node:
        case ast.Call() if node in readers:
            return True
        case ast.Call(ast.Attribute(owner, method)) if method in _HARMLESS_METHODS:
            return _chained(owner, readers)
        case ast.Call(_, [only], []):
            return _chained(only, readers)
        case ast.BinOp(left, _, right):
            return _chained(left, readers) or _chained(right, readers)
    return False


def _may_write(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, method)):
            return method not in _HARMLESS_METHODS
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return True
        case ast.Assign() | ast.If() | ast.Return():
            return False
    return isinstance(node, (ast.stmt, ast.Call, ast.Yield, ast.YieldFrom))
