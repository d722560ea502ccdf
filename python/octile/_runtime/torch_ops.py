"""An operation as two torch ops, through which tracers, modes and tensor subclasses see it.

`torch.ops.octile.gemm` returns new results, and `torch.ops.octile.gemm_out` writes to given ones.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet

from octile._operands import Quantized
from octile._runtime.arrays import leaves
from octile._runtime.declaration import Declaration
from octile._runtime.gradients import needs_gradient, results_without_gradient
from octile._runtime.kinds import Fields
from octile._runtime.visibility import is_plain, mark_written

_library = torch.library.Library("octile", "FRAGMENT")


def _tensors(fields: Fields) -> list[Tensor]:
    return [value for value in leaves(fields) if isinstance(value, Tensor)]


def _map_tensors(change: Callable[[Tensor], Tensor], fields: Any) -> Any:
    if isinstance(fields, (tuple, list)):
        return type(fields)(_map_tensors(change, field) for field in fields)
    return change(fields) if isinstance(fields, Tensor) else fields


def _without_negative_bits(fields: Fields) -> Fields:
    if not any(tensor.is_neg() for tensor in _tensors(fields)):
        return fields
    return _map_tensors(Tensor.resolve_neg, fields)  # type: ignore[no-any-return]


def _parameters(fields: dict[str, str]) -> list[str]:
    return [f"{schema} {name.replace('.', '_')}" for name, schema in fields.items()]


def _define(name: str, parameters: list[str], returns: str, **kernels: Callable[..., Any]) -> Any:
    schema = f"{name}({', '.join(parameters)}) -> {returns}"
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"octile::{name}", kernels.pop("fake"), lib=_library)
    _library.impl(name, kernels.pop("real"), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    # torch's own handling of the negative bit takes neither lists nor several outputs.
    _library.impl(name, torch.library.fallthrough_kernel, "Negative")  # type: ignore[no-untyped-call]
    for key, kernel in kernels.items():
        _library.impl(name, kernel, key, with_keyset=True)  # type: ignore[no-untyped-call]
    return getattr(torch.ops.octile, name).default


class TorchOps:
    """`write` and `compute` are the operation's, for tensors that torch has finished with."""

    def __init__(
        self,
        declaration: Declaration,
        write: Callable[[Fields], None],
        compute: Callable[[object, Fields, bool], Fields],
    ) -> None:
        self._name, self._results = declaration.name, declaration.results
        self._write, self._compute = write, compute
        self._outputs = len(declaration.result_fields)
        self._has_list = declaration.result_fields.get("out") == "Tensor[]"
        written = {
            name: schema.replace("Tensor", f"Tensor(a{index}!)")
            for index, (name, schema) in enumerate(declaration.result_fields.items())
        }
        inputs = _parameters(declaration.input_fields)
        self._writing_op = _define(
            f"{self._name}_out",
            _parameters(written) + inputs,
            "()",
            real=self._write_real,
            fake=lambda *fields: None,
            Autograd=self._write_under_autograd,
            ADInplaceOrView=self._write_with_new_version,
        )
        if declaration.allocates:
            self._computing_op = _define(
                self._name,
                ["ScalarType? out_dtype", "bool quantizes", *inputs],
                "Tensor[]",
                real=lambda *fields: self._results_of(_without_negative_bits(fields), False),
                fake=lambda *fields: self._results_of(fields, True),
                Autograd=self._compute_under_autograd,
            )

    def write(self, fields: Fields) -> None:
        self._writing_op(*fields)

    def compute(self, out_dtype: object, inputs: Fields) -> Any:
        quantizes = out_dtype is Quantized
        results = self._computing_op(None if quantizes else out_dtype, quantizes, *inputs)
        return results if self._has_list else self._results.pack(*results)

    def _results_of(self, fields: Fields, is_fake: bool) -> list[Tensor]:
        out_dtype = Quantized if fields[1] else fields[0]
        return _tensors(self._compute(out_dtype, fields[2:], is_fake))

    def _compute_under_autograd(self, keys: DispatchKeySet, *fields: Any) -> list[Tensor]:
        tensors = _tensors(fields)
        if is_plain(tensors):  # as in compiled code
            return self._results_of(fields, False)

        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self._computing_op.redispatch(
                    keys & torch._C._after_autograd_keyset, *fields
                )

        if needs_gradient(self._name, tensors):
            return results_without_gradient(self._name, run, tensors)
        return run()  # type: ignore[no-any-return]

    def _write_real(self, *fields: Any) -> None:
        resolved = _without_negative_bits(fields)
        self._write(resolved)
        outputs = (_tensors(each[: self._outputs]) for each in (fields, resolved))
        for out, written in zip(*outputs, strict=True):
            if written is not out:
                out.copy_(written)

    def _write_under_autograd(self, keys: DispatchKeySet, *fields: Any) -> None:
        outputs, inputs = _tensors(fields[: self._outputs]), _tensors(fields[self._outputs :])
        if is_plain(outputs + inputs):
            self._write(fields)
            mark_written(outputs)
            return
        if needs_gradient(self._name, outputs + inputs):
            # This comes first, since autograd may refuse: `out` could be a parameter.
            for out in filter(Tensor.is_floating_point, outputs):
                results_without_gradient(self._name, lambda out=out: [out], [out, *inputs])  # type: ignore[misc]
        with torch._C._AutoDispatchBelowAutograd():
            self._writing_op.redispatch(keys & torch._C._after_autograd_keyset, *fields)

    def _write_with_new_version(self, keys: DispatchKeySet, *fields: Any) -> None:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            self._writing_op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *fields)
        mark_written(fields[: self._outputs])
