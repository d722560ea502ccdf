"""Checks an engine's hooks by reading its source. Importing it would take seconds, and a GPU."""

import ast
import functools
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path


def folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _statements_of(module: str) -> list[ast.stmt]:
    package, *inner = module.split(".")
    if (folder := folder_of(package)) is None:
        return []
    path = folder.joinpath(*inner)
    try:
        source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
        return ast.parse(source).body
    except (OSError, SyntaxError):
        return []


def _definitions(statements: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    for node in statements:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.asname or alias.name, node) for alias in node.names)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((each.id, node) for each in targets if isinstance(each, ast.Name))


def _parameters_of(node: ast.stmt) -> str | None:
    if not isinstance(node, ast.FunctionDef):
        return None
    named = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
    return ", ".join(each.arg for each in named if each.arg not in ("self", "cls"))


def first_misfit(hooks: Iterable[str]) -> str | None:
    """A hook is `module:Class.name`, and then `(a, b)` if it must take just those parameters."""
    statements_of = functools.cache(_statements_of)
    for hook in hooks:
        place, is_function, parameters = hook.removesuffix(")").partition("(")
        module, _, names = place.partition(":")
        statements = statements_of(module)
        for name in names.split("."):
            if (node := dict(_definitions(statements)).get(name)) is None:
                return f"{module} has no {names}"
            statements = node.body if isinstance(node, ast.ClassDef) else []
        if is_function and node and _parameters_of(node) != parameters:
            return f"{module}.{names} does not take ({parameters})"
    return None
