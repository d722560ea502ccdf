"""The methods of `PreTrainedModel` that Octile wraps, where a quantizer's hooks fall short.

A model knows nothing of layers that were converted apart, as by `convert(model.model.layers)`, and
it writes its config before it asks for any weight. So `save_pretrained` must look for them. Models
without FP8 weights of Octile's behave as before.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from octile.nn._transformers.description import METHOD, Description, fp8_keys
from octile.nn._transformers.saving import save


def is_described(model: Module) -> bool:
    return getattr(model, "quantization_method", None) == METHOD


def _saving(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        saves_adapters_only = getattr(model, "_hf_peft_config_loaded", False)
        inherits = isinstance(getattr(model.config, "quantization_config", None), Description)
        if saves_adapters_only or not (is_described(model) or inherits or fp8_keys(model)):
            return original(model, *args, **kwargs)
        return save(original, inspect.signature(original).bind(model, *args, **kwargs))

    return save_pretrained


def _casting(original: Callable[..., Any]) -> Callable[..., Any]:
    """transformers refuses to cast any quantized model, but these weights can be cast."""

    @functools.wraps(original)
    def cast(model: Any, *args: Any) -> Any:
        method = getattr(Module, original.__name__) if is_described(model) else original
        return method(model, *args)

    return cast


def extend() -> None:
    for name, wrap in (("save_pretrained", _saving), ("half", _casting), ("float", _casting)):
        setattr(PreTrainedModel, name, wrap(getattr(PreTrainedModel, name)))
