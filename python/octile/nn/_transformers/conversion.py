"""What `convert` does for the transformers models inside what it is given."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedConfig, PreTrainedModel

from octile.nn._adopt import adopt, formats_of
from octile.nn._layer import Layer
from octile.nn._transformers import methods
from octile.nn._transformers.conversions import stacks_experts
from octile.nn._transformers.description import (
    METHOD,
    Source,
    asks_for_powers_of_two,
    describe_in,
    fp8_keys,
)
from octile.nn._transformers.quantizer import OctileConfig, OctileQuantizer
from octile.nn._weights import stored
from octile.nn._weights.distributed import gathered, sharded_like
from octile.nn._weights.format import E4M3, PLAIN_DTYPES, Format
from octile.nn._weights.stored import SCALES


def _outermost_models(module: Module) -> Iterator[Any]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def check_convertible(module: Module) -> None:
    for model in _outermost_models(module):
        method = getattr(model, "quantization_method", METHOD)
        if (method := getattr(method, "value", method)) not in (METHOD, "fp8"):
            raise ValueError(
                f"convert: {type(model).__name__} is quantized with {method}; load it without "
                "that, or if its checkpoint is in block FP8, with octile.nn.from_pretrained"
            )


def plain_in_checkpoint(module: Module) -> set[Module]:
    """Of a checkpoint that was loaded for training, the modules that it does not have in FP8."""
    return {
        part
        for model in _outermost_models(module)
        if hasattr(model, "_fp8_source") and model._fp8_source.keys and not fp8_keys(model)
        for part in model.modules()
        if not isinstance(part, Layer)
    }


def adopt_fp8_layers(module: Module, chosen: dict[str, Module]) -> None:
    """Takes over transformers' own FP8 layers, with the same bits."""
    model = next(_outermost_models(module), None)
    quantizer = getattr(model, "hf_quantizer", None)
    stated = quantizer.quantization_config.to_dict() if quantizer else {}
    plain = (p for name, p in module.named_parameters() if not name.endswith(SCALES))
    dtype = next((p.dtype for p in plain if p.dtype in PLAIN_DTYPES), torch.bfloat16)
    # With no model to ask, experts are taken to have been stored as nearly all families do.
    is_apart = model is None or any(map(stacks_experts, getattr(model, "_weight_conversions", ())))

    taken = False
    for path, part in chosen.items():
        formats = formats_of(part) or {}
        if any(getattr(part, name).dtype == E4M3 for name in formats):
            rule = asks_for_powers_of_two(stated)
            formats = {
                n: Format(halves=f.halves and is_apart, power_of_two=rule)
                for n, f in formats.items()
            }
            _adopt_fp8_layer(f"convert: {path}", part, formats, dtype, is_apart)
            taken = True
    if taken and model is not None:
        stated = {key: value for key, value in stated.items() if value and key != "quant_method"}
        model._fp8_source = Source(stated, fp8_keys(model))


def _adopt_fp8_layer(
    call: str, module: Any, formats: dict[str, Format], dtype: torch.dtype, is_apart: bool
) -> None:
    def read(call: str, tensors: Mapping[str, Tensor], prefix: str, name: str) -> stored.Stored:
        data, scales = gathered(tensors[name]), gathered(tensors[name + SCALES])
        return stored.from_arranged(call, name, data, scales, formats[name], dtype)

    found = {name: read(call, module._parameters, "", name) for name in formats}
    for name in formats:
        del module._parameters[name + SCALES]
    layer: Any = adopt(module, formats)
    for name, (weight, scales_dtype) in found.items():
        setattr(layer, name, Parameter(sharded_like(layer._held(name), weight), False))
        layer._scales_dtype = scales_dtype
    if "down_proj" in formats:
        layer._stored_apart = is_apart
    layer._serve_offloaded(read)


def describe(module: Module) -> None:
    """Brings each model's config, and what Trainer asks of it, in line with its weights."""
    for model in _outermost_models(module):
        is_frozen = bool(fp8_keys(model))
        if not is_frozen and not methods.is_described(model):
            continue
        # A model with no head may be part of another, and must go on sharing its config.
        if model.base_model is not model or hasattr(model.config, "quantization_config"):
            _unshare_config(model)
            describe_in(model.config, model)
        quantizer = OctileQuantizer(OctileConfig())
        layers = (part for part in model.modules() if isinstance(part, Layer))
        quantizer.is_qat_trainable = any(layer.trainable for layer in layers)
        marks = {"is_quantized": True, "quantization_method": METHOD, "hf_quantizer": quantizer}
        for name, value in marks.items():
            vars(model).pop(name, None)
            if is_frozen:
                setattr(model, name, value)


def _unshare_config(model: Module) -> None:
    """Models that were built from one config hold the same object."""
    copies: dict[int, Any] = {}
    for part in model.modules():
        for name, value in vars(part).items():
            if isinstance(value, PreTrainedConfig):
                vars(part)[name] = copy.deepcopy(value, copies)
