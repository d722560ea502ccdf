"""The `quantization_config` of a block-FP8 model: checking a checkpoint's, and writing one."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from octile.nn._layer import Layer
from octile.nn._weights.distributed import is_fp8
from octile.nn._weights.format import E4M3, WEIGHT_BLOCK

METHOD = "octile"
"""The name that transformers knows Octile's quantizer by. Files say "fp8"."""

_FORMAT = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": list(WEIGHT_BLOCK),
}
_COMPRESSED_WEIGHTS = {
    "type": "float",
    "num_bits": 8,
    "strategy": "block",
    "block_structure": list(WEIGHT_BLOCK),
    "symmetric": True,
}


class Description(dict[str, Any]):
    """One that Octile wrote. Another model may be built from the config that has it."""


class Source(NamedTuple):
    """The checkpoint that a model came from. Its description holds while the same weights do."""

    stated: dict[str, Any]
    keys: frozenset[str]


def checked(source: object, stated: dict[str, Any] | None) -> dict[str, Any]:
    """Returns a checkpoint's description in the form that Octile saves."""

    def require(settings: dict[str, Any], expected: dict[str, Any]) -> None:
        for key, value in expected.items():
            found = settings.get(key) or None
            if (list(found) if isinstance(found, tuple) else found) != value:
                raise ValueError(
                    f"from_pretrained: {source} has {key} = {found!r}; only {value!r} is supported"
                )

    if stated is None:  # the weights may be in FP8 all the same
        return {}
    if stated.get("quant_method") != "compressed-tensors":
        # Publishers spell `fmt` in several ways, and each tensor's own dtype is checked anyway.
        require({"activation_scheme": "dynamic", **stated, "fmt": "e4m3"}, _FORMAT)
        return stated
    require(stated, dict.fromkeys(("kv_cache_scheme", "transform_config")))
    require({"format": "dense", **(stated.get("sparsity_config") or {})}, {"format": "dense"})
    for group in stated.get("config_groups", {}).values():
        require(group.get("weights") or {}, _COMPRESSED_WEIGHTS)
        require(group.get("input_activations") or {"dynamic": True}, {"dynamic": True})
    return {}


def asks_for_powers_of_two(stated: dict[str, Any]) -> bool:
    return str(stated.get("scale_fmt")).startswith("ue8m0")


def fp8_weights(model: Module) -> Iterator[tuple[str, Layer, str]]:
    """Each FP8 weight's prefix in the state dict, its layer and its name there."""
    for path, layer in model.named_modules(remove_duplicate=False):
        for name in layer._formats if isinstance(layer, Layer) else ():
            if is_fp8(layer._parameters.get(name)):
                yield f"{path}." if path else "", layer, name


def fp8_keys(model: Module) -> frozenset[str]:
    return frozenset(prefix + name for prefix, _, name in fp8_weights(model))


def source_of(model: Module) -> Source | None:
    source: Source | None = vars(model).get("_fp8_source")
    return source if source and source.stated and source.keys == fp8_keys(model) else None


def describe_in(config: Any, model: Any) -> None:
    """Makes `config` say which of `model`'s weights are in FP8 now."""
    vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    vars(config).pop("quantization_config", None)
    formats = [layer._formats[name] for _, layer, name in fp8_weights(model)]
    if not formats:
        return
    stated = dict(source.stated) if (source := source_of(model)) else {}
    if all(format.power_of_two for format in formats):
        stated.setdefault("scale_fmt", "ue8m0")
    listed = stated.get("modules_to_not_convert") or stated.get("ignored_layers") or []
    others = list(dict.fromkeys([*listed, *_plain_modules(model)]))
    config.quantization_config = Description(stated | _FORMAT, modules_to_not_convert=others)
    # The same flag may also tie embeddings to each other, and those are stored only once.
    tied, keys = getattr(model, "all_tied_weights_keys", {}), fp8_keys(model)
    if tied and tied.keys() <= keys and keys.isdisjoint(tied.values()):
        config.tie_word_embeddings = False
        config.get_text_config(decoder=True).tie_word_embeddings = False


def _plain_modules(model: Module) -> Iterator[str]:
    """Patterns for the modules that transformers would otherwise take to be in FP8."""
    modules = dict(model.named_modules(remove_duplicate=False))
    in_fp8 = {
        name
        for name, module in modules.items()
        if any(is_fp8(part) or part.dtype == E4M3 for part in module.parameters(recurse=False))
    }
    for name, module in modules.items():
        is_candidate = isinstance(module, (torch.nn.Linear, Layer)) or name.endswith(".experts")
        if is_candidate and name not in in_fp8:
            # A pattern also matches names that merely start or end with it.
            is_loose = any(other.startswith(name) or other.endswith(name) for other in in_fp8)
            yield f"{re.escape(name)}$" if is_loose else name
