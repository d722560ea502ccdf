"""Reads an operation's arguments from the signature of the function that declares it."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

from octile._frameworks import Tensor
from octile._operands import Quantized
from octile._runtime import visibility
from octile._runtime.kinds import INPUTS, RESULTS, Fields, Kind

# The commonest call, on plain tensors, goes from here straight to the library.
_ENTRY = """
def {name}{signature}:
    {take_inputs_apart}
    is_direct = not is_compiling() and {inputs_are_plain}
    if out is None and {allocates}:
        if not is_direct:
            return operation.compute({out_dtype}, ({inputs},), ({arguments},))
        try:
            out = allocate({arguments})
        except Exception as failure:
            operation.explain(failure, ({inputs},), {out_dtype})
        {take_out_apart}
        {fill_new}
        return out
    {take_out_apart}
    if {out_dtype} is not None:
        operation.check_dtype(({outputs},), {out_dtype})
    if is_direct and {outputs_are_plain}:
        {fill_given}
        {mark_written}
    else:
        operation.write(({outputs},), ({inputs},))
    return pack({outputs}) if {allocates} else None
"""
_LIBRARY_CALL = """try:
            if needed := library({results}, None, {fields}):
                operation.run_with_scratch(needed, {results}, ({fields}))
        except (BufferError, RuntimeError):
            operation.refusals.check_memory(({fields}))
            raise"""


def _tensor_variables(fields: dict[str, str]) -> dict[str, str]:
    return {_variables([name]): schema for name, schema in fields.items() if "Tensor" in schema}


def _fields(name: str, kind: Kind) -> dict[str, str]:
    return {name + suffix: schema for suffix, schema in kind.fields.items()}


def _variables(fields: Iterable[str]) -> str:
    return ", ".join(f"_{field.replace('.', '_')}" for field in fields)


class Declaration:
    """`out` is what the operation writes, `out_dtype` is for its body, and the rest are inputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self._function = function
        self._parameters = inspect.signature(function).parameters
        annotations = {name: each.annotation for name, each in self._parameters.items()}
        self.allocates = self._parameters["out"].default is None
        out = annotations.pop("out")
        self.results = RESULTS[typing.get_args(out)[0] if self.allocates else out]
        self._inputs = {
            name: INPUTS[annotation]
            for name, annotation in annotations.items()
            if name != "out_dtype"
        }
        self.result_fields = _fields("out", self.results)
        self.input_fields = {
            field: schema
            for name, kind in self._inputs.items()
            for field, schema in _fields(name, kind).items()
        }
        # Taking every argument by position spares each call a dict.
        code = function.__code__.replace(co_argcount=len(self._parameters), co_kwonlyargcount=0)
        self.allocate = types.FunctionType(code, function.__globals__)

    def bind(self, args: Fields, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument of a call, by name."""
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def inputs_from(self, arguments: dict[str, Any]) -> Fields:
        inputs: Fields = ()
        for name, kind in self._inputs.items():
            inputs += kind.take_apart(f"{self.name}: {name}", arguments[name])
        return inputs

    def out_dtype_in(self, arguments: Fields) -> object:
        return dict(zip(self._parameters, arguments, strict=True)).get("out_dtype")

    def arguments_from(self, out_dtype: object, inputs: Fields) -> Fields:
        """The arguments of `allocate`, for a call that was taken apart."""
        values, fields = {"out": None, "out_dtype": out_dtype}, iter(inputs)
        for name, kind in self._inputs.items():
            values[name] = kind.pack(*(next(fields) for _ in kind.fields))
        return tuple(values[name] for name in self._parameters)

    def entry(self, **names: object) -> Callable[..., Any]:
        """A function with the declared signature. `names` are those that `_ENTRY` uses.

        Its source is generated, as a dataclass's is. Binding the arguments in a loop would add a
        third to the host time of a small product.
        """
        for name, kind in {**self._inputs, "out": self.results}.items():
            names |= {f"unpack_{name}": kind.unpack, f"absent_{name}": kind.absent}
        read, written = _tensor_variables(self.input_fields), _tensor_variables(self.result_fields)
        all_fields = _variables(self.result_fields | self.input_fields)
        bare = [inspect.Parameter(name, each.kind) for name, each in self._parameters.items()]
        source = _ENTRY.format(
            name=self.name,
            signature=inspect.Signature(bare),
            arguments=", ".join(self._parameters),
            allocates=self.allocates,
            out_dtype="out_dtype" if "out_dtype" in self._parameters else "no_dtype",
            take_inputs_apart="; ".join(self._taking_apart(*each) for each in self._inputs.items()),
            take_out_apart=self._taking_apart("out", self.results._replace(absent=None)),
            inputs=_variables(self.input_fields),
            outputs=_variables(self.result_fields),
            fill_new=_LIBRARY_CALL.format(results="NEW", fields=all_fields),
            fill_given=_LIBRARY_CALL.format(results="GIVEN", fields=all_fields),
            inputs_are_plain=visibility.source_testing_inputs(read),
            outputs_are_plain=visibility.source_testing_tensors(written),
            mark_written=visibility.source_marking_written(written),
        )
        names |= visibility.NAMES_IN_SOURCE | {"Quantized": Quantized, "Tensor": Tensor}
        names |= {"allocate": self.allocate, "pack": self.results.pack, "no_dtype": None}
        exec(compile(source, f"<octile.{self.name}>", "exec"), names)
        entry: Any = names[self.name]
        entry.__defaults__ = self._function.__defaults__
        entry.__kwdefaults__ = self._function.__kwdefaults__
        return functools.update_wrapper(entry, self._function)

    def _taking_apart(self, name: str, kind: Kind) -> str:
        """A statement that gives each of an argument's fields a variable."""
        variables = _variables(_fields(name, kind))
        if kind.unpack is None:
            return f"{variables} = {name}"
        unpacked = f"unpack_{name}('{self.name}: {name}', {name})"
        if kind.shortcut:
            unpacked = f"{kind.shortcut.format(name)} else {unpacked}"
        if kind.absent is not None:
            unpacked = f"absent_{name} if {name} is None else {unpacked}"
        return f"{variables}, = {unpacked}"
