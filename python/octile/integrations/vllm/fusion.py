"""Moves a linear layer's quantization into the norm or the activation before it.

The graphs are Inductor's, after decomposition and with no mutation in them. What is not recognized
is left as it is, and the layer then quantizes its own input.
"""

import operator
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg

from octile.integrations import _ops

_aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
_POWER_OF_TWO = 5  # its place among `linear`'s arguments
_MOST_DIMENSIONS = 3


def _arguments(node: Any, op: Any) -> Any:
    """Nothing, unless the node is a call of `op`."""
    return node.args if isinstance(node, Node) and node.target is op and not node.kwargs else ()


def _value(node: Node) -> Any:
    return node.meta["val"]


def _insert(before: Node, op: Any, *arguments: Any) -> list[Node]:
    """Returns a node for each of the op's results."""
    graph, values = before.graph, map_arg(arguments, _value)
    with detect_fake_mode(values), graph.inserting_before(before):  # type: ignore[union-attr]
        call = graph.call_function(op, arguments)
        call.meta["val"] = op(*values)
        results = []
        for index, value in enumerate(_value(call)):
            results.append(graph.call_function(operator.getitem, (call, index)))
            results[-1].meta["val"] = value
    return results


def _rounding_wanted(rows: Node) -> bool | None:
    """The `power_of_two` of the layers that read `rows`. None if anything else needs them too."""
    wanted = set()
    for user in rows.users:
        arguments = _arguments(user, _ops.linear)
        if arguments[:2] != (rows, None):
            return None
        wanted.add(arguments[_POWER_OF_TWO])
    return wanted.pop() if len(wanted) == 1 and _value(rows).ndim <= _MOST_DIMENSIONS else None


def _feed_layers(rows: Node, data: Node, scales: Node) -> None:
    for layer in list(rows.users):
        layer.args = (data, scales, *layer.args[2:])


def _results(call: Node) -> dict[int, Node] | None:
    """Those of a call with several, by index, if each is taken once."""
    found = {user.args[1]: user for user in call.users if user.target is operator.getitem}
    return found if len(found) == len(call.users) else None  # type: ignore[return-value]


def _is_plain_norm(x: Node, weight: Node | None, eps: Any, variance_size: Any = None) -> bool:
    if weight is None or variance_size is not None or not isinstance(eps, float):
        return False
    return bool(_value(weight).dtype == _value(x).dtype and _value(weight).ndim == 1)


def _fuse_norm(norm: Node) -> None:
    arguments = _arguments(norm, norm.target)
    if arguments and _is_plain_norm(*arguments) and (wanted := _rounding_wanted(norm)) is not None:
        _feed_layers(norm, *_insert(norm, _ops.rms_norm_quantize, *arguments[:3], wanted))


def _fuse_add_and_norm(norm: Node) -> None:
    arguments, results = _arguments(norm, norm.target), _results(norm)
    if not arguments or not results or 0 not in results:
        return
    x, residual, *rest = arguments
    layouts = {(_value(each).dtype, str(_value(each).shape)) for each in (x, residual)}
    wanted = _rounding_wanted(results[0])
    if wanted is None or len(layouts) > 1 or not _is_plain_norm(x, *rest):
        return
    data, scales, total = _insert(norm, _ops.add_rms_norm_quantize, *arguments[:4], wanted)
    _feed_layers(results[0], data, scales)
    if 1 in results:
        results[1].replace_all_uses_with(total)


def fuse_norms(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is torch.ops.vllm_ir.rms_norm.default:
            _fuse_norm(node)
        elif node.target is torch.ops.vllm_ir.fused_add_rms_norm.default:
            _fuse_add_and_norm(node)


def _uncast(node: Any) -> Any:
    """Looks through a cast between the types that activations are computed in."""
    match _arguments(node, _CAST):
        case (source, torch.float32 | torch.bfloat16 | torch.float16):
            return source
    return node


def _argument_of_silu(node: Any) -> Any:
    """torch decomposes it as `g * sigmoid(g)` or `g / (exp(-g) + 1)`, depending on its version."""
    match _arguments(node, _aten.mul.Tensor):
        case (g, sigmoid) if _arguments(sigmoid, _aten.sigmoid.default) == (g,):
            return g
    match _arguments(node, _aten.div.Tensor):
        case (g, divisor):
            match _arguments(divisor, _aten.add.Tensor):
                case (power, 1) if exponent := _arguments(power, _aten.exp.default):
                    return g if _arguments(exponent[0], _aten.neg.default) == (g,) else None
    return None


def _columns(node: Any) -> tuple[Node, int, int, int] | None:
    """If the node is `x[..., start:end]`: `x`, `start`, `end` and the width of `x`."""
    match _arguments(node, _aten.slice.Tensor):
        case (x, int(axis), int(start), int(end)) if axis in (-1, _value(x).ndim - 1):
            width = _value(x).shape[-1]
            return (x, start, min(end, width), width) if isinstance(width, int) else None
    return None


def _input_of_swiglu(node: Node) -> Node | None:
    """`x`, if the node is `silu(x[..., :n]) * x[..., n:]` of `x`'s whole width."""
    match _arguments(node, _aten.mul.Tensor):
        case (activated, up) if found := _columns(up):
            x, half, *ends = found
            gate = _uncast(_argument_of_silu(_uncast(activated)))
            if ends == [2 * half, 2 * half] and _columns(gate) == (x, 0, half, 2 * half):
                return x
    return None


def fuse_activations(graph: Graph) -> None:
    """Not into the product before them: a dense layer is slower with the gated epilogue."""
    for node in list(graph.nodes):
        if (x := _input_of_swiglu(node)) and (wanted := _rounding_wanted(node)) is not None:
            _feed_layers(node, *_insert(node, _ops.gate_quantize, x, "silu", wanted))
    graph.eliminate_dead_code()
