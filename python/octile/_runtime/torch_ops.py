"""The operations as `torch.ops.octile.*`, which is how tracers and compilers see them.

Like the library, an op writes to outputs that it is given, and takes its arguments in the same
order. So the public functions allocate in one way for both, and a fake kernel has nothing to do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octile._calls import FUNCTIONS, prepare_list, run_with_scratch

_OPERANDS = "Tensor a, Tensor? a_scales, Tensor b, Tensor? b_scales"
_ROUTING = "int kind, Tensor routing, SymInt alignment, bool zero_padding, SymInt? expected_rows"
_OUTPUT = (
    "Tensor(a!) out, Tensor? bias, float? out_scale, Tensor? out_scale_tensor, bool accumulate, "
    "SymInt[]? head_splits"
)
_EXECUTION = "SymInt? num_sms, bool batch_invariant, bool constant_weights, bool pdl"
_GATE = "float alpha, float beta, float limit"
_SCALE_RULE = "float amax_floor, bool power_of_two"
_GATING = f"{_GATE}, Tensor(b!)? out_scales, {_SCALE_RULE}"
_QUANTIZED = "Tensor x, Tensor(a!) data, Tensor(b!) scales"
_QUANTIZING = f"{_SCALE_RULE}, Tensor? counts, Tensor? offsets, bool pdl"

# The arguments that come before each product's output.
_PRODUCT_INPUTS = {
    "gemm": _OPERANDS,
    "grouped_gemm": f"{_OPERANDS}, {_ROUTING}",
    "gated_gemm": f"{_OPERANDS}, {_GATING}",
    "gated_grouped_gemm": f"{_OPERANDS}, {_ROUTING}, {_GATING}",
    "grouped_wgrad": f"{_OPERANDS}, Tensor offsets",
}
_INPUT_COUNTS = {name: len(inputs.split(",")) for name, inputs in _PRODUCT_INPUTS.items()}
_QUANTIZERS = {
    "quantize": f"{_QUANTIZED}, {_QUANTIZING}",
    "quantize_transposed": f"{_QUANTIZED}, {_QUANTIZING}",
    "quantize_with_transpose": (
        f"{_QUANTIZED}, Tensor(c!) direct_data, Tensor(d!) direct_scales, {_QUANTIZING}"
    ),
}
_MOE = (
    "Tensor x, Tensor? x_scales, Tensor w_gate_up, Tensor? gate_up_scales, Tensor w_down, "
    f"Tensor? down_scales, Tensor topk_ids, Tensor topk_weights, Tensor(a!) out, {_GATE}, "
    f"Tensor? gate_up_bias, Tensor? down_bias, Tensor? expert_map, {_SCALE_RULE}, {_EXECUTION}"
)
_ROUTE = (
    "Tensor x, Tensor? x_scales, Tensor topk_ids, Tensor(a!) data, Tensor(b!) scales, "
    f"Tensor(c!) offsets, Tensor(d!) rows, Tensor? expert_map, {_SCALE_RULE}, bool pdl"
)
_COMBINE = "Tensor y, Tensor rows, Tensor topk_weights, Tensor(a!) out, bool pdl"
_LIST = (
    "Tensor[] a, Tensor?[] a_scales, Tensor[] b, Tensor?[] b_scales, Tensor(a!)[] out, "
    "Tensor?[] bias, float[] out_scale, Tensor?[] out_scale_tensor, bool accumulate, "
    f"{_EXECUTION}"
)


def _retyped(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [_retyped(item, old, new) for item in value]
    return value.view(new) if isinstance(value, Tensor) and value.dtype == old else value


def _call(name: str, arguments: Sequence[object]) -> None:
    # Inductor fails on a mutating op with e8m0 inputs, so such scales travel as uint8.
    getattr(torch.ops.octile, name)(*_retyped(arguments, torch.float8_e8m0fnu, torch.uint8))


def _scales(scales: Any) -> Any:
    return _retyped(scales, torch.uint8, torch.float8_e8m0fnu)


def _with_e8m0(arguments: Sequence[Any], operands: int) -> tuple[Any, ...]:
    """`arguments` start with this many pairs of data and scales."""
    return tuple(
        _scales(value) if index % 2 and index < 2 * operands else value
        for index, value in enumerate(arguments)
    )


def call_op(name: str, arguments: tuple[Any, ...]) -> None:
    """Takes the library's arguments, and respells the two that a schema cannot express."""
    if name in _INPUT_COUNTS:
        count = _INPUT_COUNTS[name]
        out, bias, scale, accumulate, *heads = arguments[count:-4]
        scales = (None, scale) if isinstance(scale, Tensor) else (scale, None)
        output = (out, bias, *scales, accumulate, heads if len(heads) == 3 else None)
        arguments = (*arguments[:count], *output, *arguments[-4:])
    _call(name, arguments)


def _product_kernel(name: str) -> Callable[..., None]:
    def kernel(*arguments: Any) -> None:
        *start, number, tensor, accumulate, heads = _with_e8m0(arguments[:-4], 2)
        output = (number if tensor is None else tensor, accumulate, *(heads or [None]))
        run_with_scratch(FUNCTIONS[name], (*start, *output, *arguments[-4:]))

    return kernel


def call_list_op(problems: Sequence[Sequence[Any]], options: Sequence[object]) -> None:
    """Takes the arguments of `prepare_list`."""
    *columns, scales = ([problem[field] for problem in problems] for field in range(7))
    numbers = [1.0 if scale is None or isinstance(scale, Tensor) else scale for scale in scales]
    tensors = [scale if isinstance(scale, Tensor) else None for scale in scales]
    _call("gemm_list", (*columns, numbers, tensors, *options))


def _list_kernel(*arguments: Any) -> None:
    problems = [
        (*tensors, number if tensor is None else tensor)
        for *tensors, number, tensor in zip(*_with_e8m0(arguments[:8], 2), strict=True)
    ]
    prepare_list(problems, arguments[8:]).run()


def _plain_kernel(name: str, operands: int) -> Callable[..., None]:
    return lambda *arguments: run_with_scratch(FUNCTIONS[name], _with_e8m0(arguments, operands))


_library = torch.library.Library("octile", "FRAGMENT")


def _register(name: str, parameters: str, kernel: Callable[..., None]) -> None:
    _library.define(f"{name}({parameters}) -> ()", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    # As in eager calls, results carry no gradient.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"octile::{name}", lambda *arguments: None, lib=_library)


for _name, _inputs in _PRODUCT_INPUTS.items():
    _register(_name, f"{_inputs}, {_OUTPUT}, {_EXECUTION}", _product_kernel(_name))
for _name, _parameters in _QUANTIZERS.items():
    _register(_name, _parameters, FUNCTIONS[_name])
_register("gemm_list", _LIST, _list_kernel)
_register(
    "dequantize",
    "Tensor data, Tensor? scales, Tensor(a!) out, bool pdl",
    _plain_kernel("dequantize", 1),
)
_register("moe", _MOE, _plain_kernel("moe", 3))
_register("moe_route", _ROUTE, _plain_kernel("moe_route", 1))
_register("moe_combine", _COMBINE, FUNCTIONS["moe_combine"])
