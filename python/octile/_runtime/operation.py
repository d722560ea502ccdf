"""Makes an operation of a function that declares it.

The function's signature names the arguments, its `out` is what gets written, and its body allocates
the results when there is no `out`. All else follows from that: the eager call, the torch ops, their
fake kernel, and the request for scratch memory. The library reads the arguments by name, in
src/ffi, and does all the checking.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from octile._frameworks import HAS_TORCH, Tensor, empty, is_tensor
from octile._operands import Quantized
from octile._runtime.arrays import call_with_arrays, is_read_only, leaves
from octile._runtime.declaration import Declaration
from octile._runtime.kinds import Fields
from octile._runtime.native import library
from octile._runtime.refusals import Refusals
from octile._runtime.visibility import concerns_torch, is_compiling, mark_written

if TYPE_CHECKING or HAS_TORCH:
    from octile._runtime.torch_ops import TorchOps, real_stand_ins

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Library = Callable[..., Any]

# As in src/ffi/arguments.h.
GIVEN, NEW, UNALLOCATED = range(3)


class Operation:
    def __init__(self, declaration: Declaration, library_name: str) -> None:
        self.declaration = declaration
        self._results = declaration.results
        self._label = f"{declaration.name}: out"
        self._no_results = self._results.absent or (None,) * len(declaration.result_fields)
        self._library = self.bind(library_name)
        fields = declaration.result_fields | declaration.input_fields
        self._is_tensor = [schema.startswith("Tensor") for schema in fields.values()]
        self.refusals = Refusals(declaration.name, fields)
        if HAS_TORCH:
            self._torch = TorchOps(
                declaration, self._write_for_torch, self._compute_for_torch, self.refusals
            )

    def tensors_of(self, fields: Fields) -> list[Any]:
        return [field for field, wanted in zip(fields, self._is_tensor, strict=True) if wanted]

    def bind(self, library_name: str) -> _Library:
        """A function of the library that takes this operation's fields."""
        fields = (*self.declaration.result_fields, *self.declaration.input_fields)
        bound: _Library = getattr(library, f"bind_{library_name}")(self.declaration.name, *fields)
        return bound

    def entry(self) -> Callable[..., Any]:
        return self.declaration.entry(operation=self, library=self._library, GIVEN=GIVEN, NEW=NEW)

    def write(self, outputs: Fields, inputs: Fields) -> None:
        fields = outputs + inputs
        if is_compiling() or concerns_torch(self.tensors_of(fields)):
            self._torch.write(fields)
        else:
            self.run_with_arrays(self._library, outputs, inputs)
            mark_written([out for out in leaves(outputs) if isinstance(out, Tensor)])

    def run_with_scratch(self, size: int, results: int, fields: Fields) -> None:
        self._library(results, self._scratch(fields, size), *fields)

    def compute(self, out_dtype: object, inputs: Fields, arguments: Fields) -> Any:
        """`arguments` are the same as `inputs`, but whole."""
        if is_compiling() or concerns_torch(self.tensors_of(self._no_results + inputs)):
            return self._torch.compute(out_dtype, inputs)
        self.refusals.check_mixture(self._no_results + inputs)
        return self._fill(functools.partial(call_with_arrays, self._library), inputs, arguments)

    def allocate(self, inputs: Fields, arguments: Fields) -> Any:
        try:
            return self.declaration.allocate(*arguments)
        except Exception as failure:
            self.explain(failure, inputs, self.declaration.out_dtype_in(arguments))

    def explain(self, failure: Exception, inputs: Fields, out_dtype: object = None) -> NoReturn:
        """Results usually fail to be allocated for a bad argument, which the library can name."""
        self.refusals.check_memory(self._no_results + inputs)
        try:
            call_with_arrays(self._library, UNALLOCATED, None, *self._no_results, *inputs)
        except (TypeError, ValueError) as cause:
            raise cause from None
        if isinstance(failure, TypeError):
            self.refusals.check_out_dtype(inputs, out_dtype)
        raise failure

    def run(self, function: _Library, results: int, fields: Fields) -> tuple[Any, Any]:
        """Returns the library's reply, and any scratch memory that had to be allocated for it."""
        reply = function(results, None, *fields)
        if not isinstance(reply, int):
            return reply, None
        scratch = self._scratch(fields, reply)
        return function(results, scratch, *fields), scratch

    def run_with_arrays(self, function: _Library, outputs: Fields, inputs: Fields) -> Any:
        if any(map(is_read_only, leaves(outputs))):
            raise ValueError(f"{self._label} is read-only; pass an array that can be written")
        self.refusals.check_mixture(outputs + inputs)
        return self.run(functools.partial(call_with_arrays, function), GIVEN, outputs + inputs)

    def check_dtype(self, outputs: Fields, out_dtype: object) -> None:
        if len(outputs) > 1 and outputs[1] is not None:
            found = [Quantized]
        else:
            found = [out.dtype for out in leaves(outputs[:1]) if is_tensor(out)]
        for dtype in found:
            if dtype is not out_dtype and (out_dtype is Quantized or dtype != out_dtype):
                if out_dtype is not Quantized:
                    self.refusals.check_out_dtype(outputs, out_dtype)
                has = "is a pair" if dtype is Quantized else f"has dtype {dtype}"
                raise ValueError(f"{self._label} {has} but out_dtype is {out_dtype}; drop one")

    def _scratch(self, fields: Fields, size: int) -> Any:
        return empty(next(filter(is_tensor, leaves(fields))), (size,), "scratch")

    def _fill(self, function: _Library, inputs: Fields, arguments: Fields) -> Any:
        out = self.allocate(inputs, arguments)
        self.run(function, NEW, self._results.take_apart(self._label, out) + inputs)
        return out

    def _write_for_torch(self, fields: Fields) -> None:
        self.run(self._library, GIVEN, fields)

    def _compute_for_torch(self, out_dtype: object, inputs: Fields, is_fake: bool) -> Fields:
        arguments = self.declaration.arguments_from(out_dtype, inputs)
        if is_fake:
            out = self._allocate_fake(inputs, arguments)
        else:
            out = self._fill(self._library, inputs, arguments)
        return self._results.take_apart(self._label, out)

    def _allocate_fake(self, inputs: Fields, arguments: Fields) -> Any:
        self.refusals.check_devices(self._no_results + inputs)
        try:
            return self.declaration.allocate(*arguments)
        except (IndexError, ValueError) as failure:  # a tensor has too many or too few dimensions
            with real_stand_ins(inputs) as stand_ins:
                self.explain(failure, stand_ins)


def operation(function: _Function, library_name: str | None = None) -> _Function:
    """`library_name` is that of its OCTILE_OPERATION, and by default the function's own."""
    declaration = Declaration(function)
    runner = Operation(declaration, library_name or declaration.name)
    entry: Any = runner.entry()
    entry.operation = runner
    return entry  # type: ignore[no-any-return]
