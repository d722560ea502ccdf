"""An operation as two torch ops, through which tracers, modes and tensor subclasses see it.

`torch.ops.octile.gemm` returns new results, and `torch.ops.octile.gemm_out` writes to given ones.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet
from torch.utils._python_dispatch import _disable_current_modes

from octile._operands import Quantized
from octile._runtime.arrays import leaves
from octile._runtime.declaration import Declaration
from octile._runtime.gradients import needs_gradient, results_without_gradient
from octile._runtime.kinds import Fields
from octile._runtime.refusals import Refusals
from octile._runtime.visibility import is_compiling, is_plain, mark_written

_library = torch.library.Library("octile", "FRAGMENT")
_E8M0 = torch.float8_e8m0fnu
_CONSTANTS = ("int", "int?", "float", "float?")


def _tensors(fields: Fields) -> list[Tensor]:
    return [value for value in leaves(fields) if isinstance(value, Tensor)]


def _map_tensors(change: Callable[[Tensor], Tensor], fields: Any) -> Any:
    if isinstance(fields, (tuple, list)):
        return type(fields)([_map_tensors(change, field) for field in fields])
    return change(fields) if isinstance(fields, Tensor) else fields


def _retyped(fields: Any, old: torch.dtype, new: torch.dtype) -> Fields:
    return tuple(_map_tensors(lambda each: each.view(new) if each.dtype == old else each, fields))


def _without_negative_bits(fields: Fields) -> Fields:
    if not any(tensor.is_neg() for tensor in _tensors(fields)):
        return fields
    return _map_tensors(Tensor.resolve_neg, fields)  # type: ignore[no-any-return]


def _as_constant(value: Any) -> Any:
    """torch.compile(dynamic=True) makes symbols even of globals and defaults, and then fails if two
    autograd functions use the same one."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # takes half a second

    return guard_scalar(value) if isinstance(value, (int, float)) else value


@contextlib.contextmanager
def real_stand_ins(fields: Fields) -> Iterator[Fields]:
    """For fake fields, ones of the same shapes and types that the library can check."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(stand_in, value))
        if isinstance(value, Tensor):
            return torch.empty(list(map(int, value.shape)), dtype=value.dtype, device="cpu")
        return int(value) if isinstance(value, torch.SymInt) else value

    with _disable_current_modes():
        yield tuple(map(stand_in, fields))


class _Schema:
    """The fields as an op takes them. torch overlooks the tensors in a list that may hold None, so
    such a list goes as its tensors alone, and a last argument says where they belong."""

    def __init__(self, fields: dict[str, str]) -> None:
        names = [name.replace(".", "_") for name in fields]
        types = list(fields.values())
        self._constants = [index for index, type_ in enumerate(types) if type_ in _CONSTANTS]
        self._sparse = [index for index, type_ in enumerate(types) if type_ == "Tensor?[]"]
        self.parameters = [
            f"{type_.replace('?[]', '[]')} {name}" for type_, name in zip(types, names, strict=True)
        ] + [f"int[] has_{names[index]}" for index in self._sparse]

    def encode(self, fields: Fields) -> Fields:
        values = list(fields)
        for index in self._constants if is_compiling() else ():
            values[index] = _as_constant(values[index])
        for index in self._sparse:
            values[index] = [item for item in fields[index] if item is not None]
            values.append([int(item is not None) for item in fields[index]])
        return tuple(values)

    def decode(self, arguments: Fields) -> Fields:
        count = len(arguments) - len(self._sparse)
        values = list(arguments[:count])
        for index, flags in zip(self._sparse, arguments[count:], strict=True):
            tensors = iter(values[index])
            values[index] = [next(tensors) if is_given else None for is_given in flags]
        return tuple(values)


def _define(name: str, schema: _Schema, returns: str, **kernels: Callable[..., Any]) -> Any:
    signature = f"{name}({', '.join(schema.parameters)}) -> {returns}"
    _library.define(signature, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.register_fake(f"octile::{name}", kernels.pop("fake"), lib=_library)
    _library.impl(name, kernels.pop("real"), "CompositeExplicitAutograd")
    # torch's own handling of the negative bit takes neither lists nor several outputs.
    _library.impl(name, torch.library.fallthrough_kernel, "Negative")
    for key, kernel in kernels.items():
        _library.impl(name, kernel, key, with_keyset=True)
    return getattr(torch.ops.octile, name).default


class TorchOps:
    """`write` and `compute` are the operation's, for tensors that torch has finished with."""

    def __init__(
        self,
        declaration: Declaration,
        write: Callable[[Fields], None],
        compute: Callable[[object, Fields, bool], Fields],
        refusals: Refusals,
    ) -> None:
        self._name, self._results = declaration.name, declaration.results
        self._write, self._compute = write, compute
        self._outputs = len(declaration.result_fields)
        self._has_list = declaration.result_fields.get("out") == "Tensor[]"
        written = {
            name: schema.replace("Tensor", f"Tensor(a{index}!)")
            for index, (name, schema) in enumerate(declaration.result_fields.items())
        }
        self._writing = _Schema({**written, **declaration.input_fields, "has_e8m0_bytes": "bool"})
        self._computing = _Schema(
            {"out_dtype": "ScalarType?", "quantizes": "bool", **declaration.input_fields}
        )
        self._writing_op = _define(
            f"{self._name}_out",
            self._writing,
            "()",
            real=self._write_real,
            fake=lambda *fields: refusals.check_devices(fields),
            Autograd=self._write_under_autograd,
            ADInplaceOrView=self._write_with_new_version,
        )
        if declaration.allocates:
            self._computing_op = _define(
                self._name,
                self._computing,
                "Tensor[]",
                real=lambda *fields: self._results_of(_without_negative_bits(fields), False),
                fake=lambda *fields: self._results_of(fields, True),
                Autograd=self._compute_under_autograd,
            )

    def write(self, fields: Fields) -> None:
        if self._has_list and not is_compiling() and torch._C._is_tracing():
            raise RuntimeError(
                f"{self._name}: torch.jit.trace drops a call that writes to a list of tensors; "
                "leave out `out`, or use torch.export"
            )
        # Inductor fails on a mutating op with e8m0 inputs, so it gets their bytes.
        as_bytes = is_compiling() and any(each.dtype == _E8M0 for each in _tensors(fields))
        if as_bytes:
            fields = _retyped(fields, _E8M0, torch.uint8)
        self._writing_op(*self._writing.encode((*fields, as_bytes)))

    def compute(self, out_dtype: object, inputs: Fields) -> Any:
        quantizes = out_dtype is Quantized
        fields = (None if quantizes else out_dtype, quantizes, *inputs)
        results = self._computing_op(*self._computing.encode(fields))
        return results if self._has_list else self._results.pack(*results)

    def _results_of(self, fields: Fields, is_fake: bool) -> list[Tensor]:
        fields = self._computing.decode(fields)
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

    def _write_plain(self, arguments: Fields) -> None:
        *fields, has_e8m0_bytes = self._writing.decode(arguments)
        self._write(_retyped(fields, torch.uint8, _E8M0) if has_e8m0_bytes else tuple(fields))

    def _write_real(self, *fields: Any) -> None:
        resolved = _without_negative_bits(fields)
        self._write_plain(resolved)
        outputs = (_tensors(each[: self._outputs]) for each in (fields, resolved))
        for out, written in zip(*outputs, strict=True):
            if written is not out:
                out.copy_(written)

    def _write_under_autograd(self, keys: DispatchKeySet, *fields: Any) -> None:
        outputs, inputs = _tensors(fields[: self._outputs]), _tensors(fields[self._outputs :])
        if is_plain(outputs + inputs):
            self._write_plain(fields)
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
