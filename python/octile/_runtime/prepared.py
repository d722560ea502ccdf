"""A call that the library has checked and planned once, to be run many times."""

import functools
from collections.abc import Callable
from typing import Any

from octile._frameworks import array_module
from octile._runtime.arrays import ArraySnapshot, call_with_arrays, leaves
from octile._runtime.kinds import Fields
from octile._runtime.operation import GIVEN, Operation
from octile._runtime.visibility import (
    Snapshot,
    concerns_torch,
    is_compiling,
    is_plain,
    mark_written,
)


class PreparedCall:
    """It holds the tensors' addresses. Where those will not do, it makes an ordinary call instead:
    when torch has to see it, or when a tensor has been given other memory."""

    def __init__(
        self, operation: Operation, prepare: Callable[..., Any], outputs: Fields, inputs: Fields
    ) -> None:
        self._operation, self._outputs, self._inputs = operation, outputs, inputs
        fields = outputs + inputs
        self._tensors = [each for each in leaves(operation.tensors_of(fields)) if each is not None]
        self._launch = None
        self._snapshot: Snapshot | ArraySnapshot
        if is_compiling():
            return
        if all(map(array_module, self._tensors)):
            launch, self._scratch = operation.run_with_arrays(prepare, outputs, inputs)
            self._launch = functools.partial(call_with_arrays, launch)
            self._snapshot = ArraySnapshot(self._tensors)
        elif not concerns_torch(self._tensors):  # a mixture, or something to be refused
            operation.run_with_arrays(prepare, outputs, inputs)
        elif is_plain(self._tensors, ignore_gradients=True):
            self._launch, self._scratch = operation.run(prepare, GIVEN, fields)
            self._snapshot = Snapshot(self._tensors)
            # A captured graph goes on using the old memory of a tensor that is given new.
            self._storages = [tensor.untyped_storage() for tensor in self._tensors]

    def run(self) -> Any:
        if is_compiling():
            self._operation.write(self._outputs, self._inputs)
        elif self._tensors and self._launch is not None and self._snapshot.is_current():
            self._launch(GIVEN, None, self._tensors[0])
            if isinstance(self._snapshot, Snapshot):
                mark_written(self._outputs)
        else:
            self._operation.refusals.check_memory(self._outputs + self._inputs)
            self._operation.write(self._outputs, self._inputs)
        return self._operation.declaration.results.pack(*self._outputs)


def preparing(function: Any, library_name: str) -> Callable[..., PreparedCall]:
    """A function with the operation's arguments. `library_name` is what prepares it."""
    operation: Operation = function.operation
    prepare = operation.bind(library_name)
    declaration = operation.declaration

    def prepared(*args: Any, **kwargs: Any) -> PreparedCall:
        arguments = declaration.bind(args, kwargs)
        inputs, out = declaration.inputs_from(arguments), arguments["out"]
        if out is None:
            out = operation.allocate(inputs, tuple(arguments.values()))
        outputs = declaration.results.take_apart(f"{declaration.name}: out", out)
        if arguments["out"] is not None and arguments.get("out_dtype") is not None:
            operation.check_dtype(outputs, arguments["out_dtype"])
        return PreparedCall(operation, prepare, outputs, inputs)

    return prepared
