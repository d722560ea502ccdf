"""An FP8 weight as two plain parameters, its data and its scales, while transformers loads it.

transformers can then rename, stack, place and offload it like any other. The two are joined once
everything is there.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from octile.nn._adopt import adopt, formats_of, obstacle
from octile.nn._experts import Experts
from octile.nn._layer import Layer
from octile.nn._transformers.checkpoint import CALL, Fp8Parameter
from octile.nn._weights import stored
from octile.nn._weights.format import E4M3, Format

# Not `_scale_inv`: after a colon, a pattern for a weight matches its scales too, in any version.
STAGED_SCALES = ":scales"


class Staged(NamedTuple):
    format: Format
    dtype: torch.dtype
    found: Fp8Parameter


def stage(module: Any, name: str, found: Fp8Parameter, power_of_two: bool) -> Staged:
    """Replaces a parameter on the meta device with room for its data and its scales."""
    weight = module._parameters[name]
    usual = (formats_of(module) or {}).get(name, Format())
    format = _stored_format(usual, weight, found)._replace(power_of_two=power_of_two)
    data = format.arrange(weight).to(E4M3)
    scales = weight.new_empty(format.scales_shape(data.shape), dtype=found.scales_dtype)
    if not found.is_arranged:
        data, scales = format.restore(data), scales.mT if format.transposed else scales
    for key, room in ((name, data), (name + STAGED_SCALES, scales)):
        module._parameters[key] = Parameter(room, requires_grad=False)
        module._parameters[key]._is_hf_initialized = True
    return Staged(format, weight.dtype, found)


def join(module: Any, path: str, staged: dict[str, Staged]) -> None:
    """Turns a module whose parameters have been loaded into a layer."""
    read = functools.partial(_read, staged)
    found = {name: read(f"{CALL}: {path}", module._parameters, "", name) for name in staged}
    for name in staged:
        del module._parameters[name + STAGED_SCALES]
    layer = hold(module, {name: each.weight for name, each in found.items()})
    layer._scales_dtype = next(iter(found.values())).scales_dtype
    if isinstance(layer, Experts):
        layer._stored_apart = staged["down_proj"].found.is_apart
    layer._serve_offloaded(read)


def hold(module: Any, weights: dict[str, Any]) -> Layer:
    """A module of an unknown kind keeps its own forward method, which sees the real weights."""
    module._parameters.update(weights)
    usual = formats_of(module) or {}
    is_known = usual.keys() == weights.keys() and obstacle(module) is None
    formats = {name: weights[name].format for name in (usual if is_known else weights)}
    layer = adopt(module, formats, None if is_known else Layer)
    for name, weight in weights.items():
        layer.register_parameter(name, weight)
    return layer


def _stored_format(usual: Format, weight: Tensor, found: Fp8Parameter) -> Format:
    """A stack that is stored whole has its blocks cut from the whole, unless its scales say not."""
    whole = Format(usual.transposed)
    if usual == Format(halves=True) and found.scales.shape != whole.scales_shape(weight.shape):
        return usual
    return usual if found.is_apart else whole


def _read(
    staged: dict[str, Staged], call: str, tensors: Mapping[str, Tensor], prefix: str, name: str
) -> stored.Stored:
    format, dtype, found = staged[name]
    # A model may have asked for them in FP32.
    data, scales = tensors[name].to(E4M3), tensors[name + STAGED_SCALES].to(found.scales_dtype)
    if not found.is_arranged:
        data, scales = format.arrange(data), scales.mT if format.transposed else scales
    return stored.from_arranged(call, name, data, scales, format, dtype)
