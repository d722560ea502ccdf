"""How each type of argument is taken apart into fields that torch and the library both know.

A field is a tensor, a number, a flag, a string, or a list of one of these.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from octile._frameworks import Tensor, is_tensor
from octile._operands import (
    Block,
    Choices,
    Gate,
    GateGradients,
    HeadSplits,
    Operand,
    Out,
    OutScale,
    OutScales,
    Pair,
    Quantized,
    QuantizedGradient,
    RoutedTokens,
    SortedChoices,
)

Fields = tuple[Any, ...]


class Kind(NamedTuple):
    fields: dict[str, str]
    """Each field's suffix to the argument's name, and its type in a torch schema."""
    unpack: Callable[[str, Any], Fields] | None = None
    """Takes the call and the argument as errors name them, and the value. None leaves it whole."""
    pack: Callable[..., Any] = lambda value: value
    absent: Fields | None = None
    """The fields of None, if that is allowed and has to be taken apart."""
    shortcut: str = ""
    """Source for "`fields` if `test`", which spares the usual value `{0}` the call of `unpack`."""

    def take_apart(self, label: str, value: object) -> Fields:
        if value is None and self.absent is not None:
            return self.absent
        return (value,) if self.unpack is None else self.unpack(label, value)


def _wrong_type(label: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{label} is a {type(value).__name__}; it must be {expected}")


def _unpack_operand(label: str, operand: Any) -> Fields:
    if isinstance(operand, tuple) and len(operand) == 2:
        return operand
    if type(operand) is Tensor or is_tensor(operand):
        return operand, None
    if isinstance(operand, list) and len(operand) == 2:
        return tuple(operand)
    raise _wrong_type(label, operand, "a (data, scales) pair of tensors")


def _unpack_out(label: str, out: Any) -> Fields:
    return _unpack_operand(label, out) if isinstance(out, (tuple, list)) else (out, None)


def _unpack_gate(label: str, gate: Any) -> Fields:
    if not isinstance(gate, Gate):
        raise _wrong_type(label, gate, "an octile.Gate, such as Gate()")
    return gate


def _unpack_scale(label: str, scale: Any) -> Fields:
    return (None, scale) if is_tensor(scale) else (scale, None)


def _single(schema: str) -> Kind:
    return Kind({"": schema})


def _optional(kind: Kind) -> Kind:
    return Kind(
        {suffix: schema.rstrip("?") + "?" for suffix, schema in kind.fields.items()},
        kind.unpack,
        lambda *fields: None if fields[0] is None else kind.pack(*fields),
        (None,) * len(kind.fields),
    )


def _integers(*names: str) -> Kind:
    def unpack(label: str, values: Any) -> Fields:
        if not isinstance(values, (tuple, list)) or len(values) != len(names) or values[0] is None:
            raise ValueError(f"{label} is {values}; it must be ({', '.join(names)})")
        return tuple(values)

    return Kind({f".{name}": "int" for name in names}, unpack, lambda *values: values)


def _parts(make: Callable[..., Any], expected: str, parts: dict[str, Kind]) -> Kind:
    """A tuple of other kinds."""

    def unpack(label: str, values: Any) -> Fields:
        if not isinstance(values, (tuple, list)) or len(values) != len(parts):
            raise _wrong_type(label, values, expected)
        fields: Fields = ()
        for kind, value in zip(parts.values(), values, strict=True):
            if kind is _PAIR and not isinstance(value, (tuple, list)):
                raise TypeError(f"{label} has no pair in the right place; it must be {expected}")
            fields = (*fields, *kind.take_apart(label, value))
        return fields

    def pack(*fields: Any) -> Any:
        values = []
        for kind in parts.values():
            values.append(kind.pack(*fields[: len(kind.fields)]))
            fields = fields[len(kind.fields) :]
        return make(*values)

    fields = {
        part + suffix: schema
        for part, kind in parts.items()
        for suffix, schema in kind.fields.items()
    }
    return Kind(fields, unpack, pack)


def _list_of(kind: Kind) -> Kind:
    """Each field of the items becomes a list. None becomes empty lists."""

    def unpack(label: str, values: Any) -> Fields:
        if not isinstance(values, (tuple, list)) or isinstance(values, Quantized):
            raise _wrong_type(label, values, "a list")
        if kind.unpack is None:
            return (list(values),)
        items = [kind.unpack(f"{label}[{index}]", item) for index, item in enumerate(values)]
        return tuple([item[field] for item in items] for field in range(len(kind.fields)))

    return Kind(
        {suffix: f"{schema}[]" for suffix, schema in kind.fields.items()},
        unpack,
        lambda *columns: [kind.pack(*item) for item in zip(*columns, strict=True)],
        tuple([] for _ in kind.fields),
    )


_TENSOR = _single("Tensor")
_PAIR = Kind(
    {"": "Tensor", ".scales": "Tensor"},
    _unpack_operand,
    Quantized,
    shortcut="{0} if type({0}) is Quantized or (type({0}) is tuple and len({0}) == 2)",
)
_OPERAND = _PAIR._replace(fields={"": "Tensor", ".scales": "Tensor?"}, pack=lambda *pair: pair)
_GATE = Kind(
    {
        ".alpha": "float",
        ".beta": "float",
        ".limit": "float?",
        ".activation": "str",
        ".quantized_apart": "bool?",
    },
    _unpack_gate,
    Gate,
)
_SCALE = Kind(
    {"": "float?", ".tensor": "Tensor?"},
    _unpack_scale,
    lambda number, tensor: number if tensor is None else tensor,
    (None, None),
)
_SCALE_LIST = _list_of(_SCALE)
_GRADIENT = _parts(
    QuantizedGradient,
    "a QuantizedGradient",
    {
        ".direct": _optional(_PAIR),
        ".transposed": _optional(_PAIR),
        ".column_sums": _single("Tensor?"),
    },
)


def _unpack_scales(label: str, scales: Any) -> Fields:
    if not isinstance(scales, (tuple, list)):
        return (*_unpack_scale(label, scales), [], [])
    # A schema's list of floats cannot hold None.
    numbers = [1.0 if scale is None or is_tensor(scale) else scale for scale in scales]
    return None, None, numbers, [scale if is_tensor(scale) else None for scale in scales]


INPUTS: dict[object, Kind] = {
    bool: _single("bool"),
    int: _single("SymInt"),
    int | None: _single("SymInt?"),
    float: _single("float"),
    str: _single("str"),
    Tensor: _TENSOR,
    Tensor | None: _single("Tensor?"),
    Operand: _OPERAND,
    Block: _integers("rows", "cols"),
    HeadSplits | None: _optional(_integers("left", "gap", "right")),
    Gate: _GATE,
    Gate | None: _optional(_GATE),
    OutScale: _SCALE,
    OutScales: Kind(
        {**_SCALE.fields, ".list": "float[]", ".list.tensor": "Tensor?[]"},
        _unpack_scales,
        lambda number, tensor, *lists: _SCALE_LIST.pack(*lists) or _SCALE.pack(number, tensor),
    ),
    Sequence[int] | None: _list_of(_single("SymInt")),
    Sequence[Operand]: _list_of(_OPERAND)._replace(absent=None),
    Sequence[Tensor | None] | None: _list_of(_single("Tensor?")),
}
"""By an argument's annotation."""

RESULTS: dict[object, Kind] = {
    Tensor: _TENSOR,
    Pair: _PAIR,
    Out: _OPERAND._replace(
        unpack=_unpack_out,
        shortcut="({0}, None) if type({0}) is Tensor",
        pack=lambda data, scales=None: data if scales is None else Quantized(data, scales),
    ),
    tuple[Pair, Pair]: _parts(lambda *both: both, "two pairs", {"": _PAIR, ".transposed": _PAIR}),
    tuple[Pair, Tensor]: _parts(
        lambda *both: both, "((data, scales), sum)", {"": _PAIR, ".sum": _TENSOR}
    ),
    RoutedTokens: _parts(
        RoutedTokens, "a RoutedTokens", {".tokens": _PAIR, ".offsets": _TENSOR, ".rows": _TENSOR}
    ),
    SortedChoices: _parts(
        SortedChoices, "a SortedChoices", dict.fromkeys((".offsets", ".rows", ".tokens"), _TENSOR)
    ),
    Choices: _parts(Choices, "an (ids, weights) pair", {".ids": _TENSOR, ".weights": _TENSOR}),
    QuantizedGradient: _GRADIENT,
    GateGradients: _parts(
        GateGradients,
        "a GateGradients",
        {
            "": _GRADIENT._replace(absent=(None,) * len(_GRADIENT.fields)),
            ".activation": _optional(_PAIR),
            ".dots": _single("Tensor?"),
        },
    ),
    Sequence[Tensor]: _list_of(_TENSOR),
}
"""By the annotation of `out`, less its None."""
