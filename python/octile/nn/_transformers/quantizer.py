"""The quantizer through which transformers loads a block-FP8 checkpoint into Octile's layers.

While transformers reads, renames, stacks, places and offloads tensors, each FP8 weight is two plain
parameters: its data and its scales. They are joined once all are there.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from octile.nn._adopt import adopt, formats_of, obstacle
from octile.nn._layer import Layer
from octile.nn._model_experts import expert_formats, is_expert_block
from octile.nn._transformers.checkpoint import CALL, Fp8Parameter, fp8_parameters, read_headers
from octile.nn._transformers.conversions import stack_matrices
from octile.nn._transformers.description import Source, asks_for_powers_of_two, fp8_keys
from octile.nn._weights import stored
from octile.nn._weights.format import E4M3, Format

METHOD = "octile"
# Not `_scale_inv`: after a colon, a pattern for a weight matches its scales too, in any version.
_SCALES = ":scales"


@register_quantization_config(METHOD)
class OctileConfig(QuantizationConfigMixin):
    def __init__(
        self, stated: dict[str, Any] | None = None, trainable: bool = False, **_: object
    ) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.stated, self.trainable = stated or {}, trainable


class _Pending(NamedTuple):
    """A weight that is being loaded."""

    format: Format
    dtype: torch.dtype
    found: Fp8Parameter


class _RenameScales(WeightRenaming):
    """Follows the model's own renamings, and names each weight's scales after the weight."""

    __slots__ = ("names",)

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(_SCALES, _SCALES)
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.names.get(source_key, source_key), None


@register_quantizer(METHOD)
class OctileQuantizer(HfQuantizer):
    """It stays with the model, which is how Trainer knows to train nothing but adapters."""

    quantization_config: OctileConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: OctileConfig, **_: object) -> None:
        # Otherwise some versions do not cast the tensors that they rename to the model's dtype.
        super().__init__(quantization_config, pre_quantized=False)
        self._pending: dict[str, _Pending] = {}

    def is_serializable(self) -> bool:
        return True

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_master = self.quantization_config.trainable and param_name in self._pending
        return self._pending[param_name].dtype.itemsize if is_master else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._model, self._headers = model, read_headers(options["checkpoint_files"])

    def update_weight_conversions(self, conversions: list[Any], *_: object) -> list[Any]:
        """This is the first that a quantizer sees of the checkpoint's names for parameters."""
        model, headers = vars(self).pop("_model", None), vars(self).pop("_headers", None)
        if model is None:  # PEFT asks again, for an adapter's file
            return conversions
        stacks = {
            (path.rpartition(".")[2], stack)
            for path, block in model.named_modules()
            if is_expert_block(block)
            for stack in expert_formats(block)
        }
        known = {pattern for each in conversions for pattern in each.source_patterns}
        added = (stack_matrices(*each) for each in sorted(stacks))
        conversions = [*conversions, *(c for c in added if known.isdisjoint(c.source_patterns))]
        found = fp8_parameters(model, headers, conversions)
        if not found and not self.quantization_config.stated:
            raise ValueError(
                f"{CALL}: {model.name_or_path} has no weights in FP8; "
                "load it with transformers, then call octile.convert"
            )
        self._make_room(model, found)

        def renamed(key: str) -> str:
            for each in conversions:
                key = each.rename_source_key(key)[0] if isinstance(each, WeightRenaming) else key
            return key

        pairs = (pair for each in found.values() for pair in each.scales_of.items())
        names = {renamed(scales): renamed(data) + _SCALES for scales, data in pairs}
        return [*conversions, _RenameScales(names)]

    def _make_room(self, model: Any, found: dict[str, Fp8Parameter]) -> None:
        power_of_two = asks_for_powers_of_two(self.quantization_config.stated)
        for key, parameter in found.items():
            path, _, name = key.rpartition(".")
            module, empty = model.get_submodule(path), model.get_parameter(key)
            formats = formats_of(module) or {}
            if name in formats and any(f"{path}.{other}" not in found for other in formats):
                raise ValueError(
                    f"{CALL}: the checkpoint has only some of {path}'s projections in FP8; "
                    "store them alike"
                )
            format = _stored_format(formats.get(name, Format()), empty, parameter)
            self._pending[key] = _Pending(
                format._replace(power_of_two=power_of_two), empty.dtype, parameter
            )
            arranged = format.arrange(empty).shape
            scales = torch.empty(
                format.scales_shape(arranged), dtype=parameter.scales_dtype, device="meta"
            )
            if not parameter.is_arranged and format.transposed:
                scales = scales.mT
            data = empty.new_empty(arranged if parameter.is_arranged else empty.shape, dtype=E4M3)
            for suffix, part in (("", data), (_SCALES, scales)):
                module._parameters[name + suffix] = room = Parameter(part, requires_grad=False)
                room._is_hf_initialized = True  # type: ignore[attr-defined]
        tied = model.all_tied_weights_keys
        for target in [target for target in tied if target in found]:
            del tied[target]

    def postprocess_model(self, model: Any, **_: Any) -> None:
        pending, self._pending = self._pending, {}
        by_module: dict[str, dict[str, _Pending]] = {}
        for key, weight in pending.items():
            path, _, name = key.rpartition(".")
            by_module.setdefault(path, {})[name] = weight
        for path, weights in by_module.items():
            _join(model.get_submodule(path), f"{path}.", weights)
        for target, source in model.all_tied_weights_keys.items():
            if source in pending:
                path, _, name = target.rpartition(".")
                module, weight = model.get_submodule(path), model.get_parameter(source)
                module._parameters[name] = weight
                setattr(_adopt(module, {name: weight.format}), name, weight)
        model._fp8_source = Source(self.quantization_config.stated, fp8_keys(model))

    def _dequantize(self, model: Any, dtype: Any = None) -> None:
        raise NotImplementedError(
            "dequantize: Octile's layers always multiply in FP8; for plain weights, call "
            "octile.convert(model, trainable=True), and then save_pretrained"
        )


def _stored_format(usual: Format, weight: Tensor, found: Fp8Parameter) -> Format:
    """A stack that is stored whole has its blocks cut from the whole, unless its scales say not."""
    if found.is_apart:
        return usual
    whole = Format(usual.transposed)
    shapes = (format.scales_shape(weight.shape) for format in (usual, whole))
    is_apart = usual == Format(halves=True) and next(shapes) == found.scales.shape != next(shapes)
    return usual if is_apart else whole


def _adopt(module: Any, formats: dict[str, Format]) -> Layer:
    """A module of another kind keeps its own forward method, which sees the real weights."""
    is_known = (formats_of(module) or {}).keys() == formats.keys() and obstacle(module) is None
    return adopt(module, formats, None if is_known else Layer)


def _join(module: Any, prefix: str, weights: dict[str, _Pending]) -> None:
    read = functools.partial(_read, weights)
    names = [name + end for name in weights for end in ("", _SCALES)]
    loaded = {name: module._parameters.pop(name) for name in names}
    order = [name for name in formats_of(module) or () if name in weights] or weights
    found = {name: read(f"{CALL}: {prefix[:-1]}", loaded, "", name) for name in order}
    del loaded
    module._parameters.update({name: each.weight for name, each in found.items()})
    layer = _adopt(module, {name: weights[name].format for name in order})
    for name in order:
        layer._hold(name, found[name])
    if is_expert_block(layer):
        layer._stored_apart = weights["down_proj"].found.is_apart  # type: ignore[assignment]
    layer._serve_offloaded(read)


def _read(
    weights: dict[str, _Pending], call: str, tensors: Mapping[str, Tensor], prefix: str, name: str
) -> stored.Stored:
    format, dtype, found = weights[name]
    # A model may have asked for them in FP32.
    data, scales = tensors[name].to(E4M3), tensors[name + _SCALES].to(found.scales_dtype)
    if not found.is_arranged:
        data, scales = format.arrange(data), scales.mT if format.transposed else scales
    return stored.from_arranged(call, name, data, scales, format, dtype)
