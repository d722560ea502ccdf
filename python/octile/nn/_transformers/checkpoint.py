"""Which of a model's weights a checkpoint has in FP8, from the headers of its files alone."""

import copy
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from octile.nn._transformers.conversions import StackMatrices, keeps_blocks, stacks_experts
from octile.nn._weights.format import E8M0, blocks
from octile.nn._weights.stored import SCALES

CALL = "from_pretrained"
_SCALE_TYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E8M0": E8M0,
    "U8": torch.uint8,
}


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Fp8Parameter(NamedTuple):
    """One of the model's parameters, as the checkpoint has it."""

    scales_of: dict[str, str]
    """For the key of each tensor of scales, the key of the weight that it travels with."""
    scales: Header
    """The first of them."""
    is_apart: bool
    """Whether it is stacked from experts' matrices."""
    is_arranged: bool
    """Whether it arrives in the products' order, rather than the model's."""

    @property
    def scales_dtype(self) -> torch.dtype:
        return _SCALE_TYPES[self.scales.dtype]


def read_headers(files: list[str] | None) -> dict[str, Header]:
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError(f"{CALL}: the checkpoint's files are {files}; they must be safetensors")
    headers = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                part = tensors.get_slice(key)
                headers[key] = Header(part.get_dtype(), tuple(part.get_shape()))
    return headers


class _Names:
    """Where transformers will put each of a checkpoint's keys."""

    def __init__(self, model: Any, conversions: list[Any]) -> None:
        conversions = copy.deepcopy(conversions)  # they remember whether they were used
        self.own, self._prefix = model.state_dict(), model.base_model_prefix
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]

    def destination(self, key: str, converts: bool = True) -> tuple[str, Any]:
        """The first parameter that it goes to, and the converter on the way."""
        converters = self._converters if converts else []
        target, pattern = rename_source_key(
            key, self._renamings, converters, self._prefix, self.own
        )
        if target not in self.own and key in self.own:
            return key, None
        return target, next((each for each in converters if pattern in each.source_patterns), None)


def fp8_parameters(
    model: Any, headers: dict[str, Header], conversions: list[Any]
) -> dict[str, Fp8Parameter]:
    names = _Names(model, conversions)
    beside = {key: scales for key in headers if (scales := _scales_key(key, headers))}
    sources, elsewhere = defaultdict(list), {}
    for key in sorted(headers.keys() - beside.values(), key=dot_natural_key):
        if key.endswith(SCALES):
            # transformers may have renamed or joined weights on saving, and left their scales.
            elsewhere[names.destination(key.removesuffix(SCALES), converts=False)[0]] = key
        elif (place := names.destination(key))[0] in names.own:
            sources[place].append(key)

    found = {}
    for (first, converter), keys in sources.items():
        if not any(headers[key].dtype.startswith("F8") or key in beside for key in keys):
            continue
        patterns = converter.target_patterns if converter else [first]
        targets = [first.replace(patterns[0], pattern) for pattern in patterns]
        if all(target in elsewhere for target in targets):
            _check_stored(keys[0], headers[keys[0]], headers[elsewhere[first]])
            scales_of = [{elsewhere[t]: elsewhere[t].removesuffix(SCALES)} for t in targets]
        else:
            for key in keys:
                _check_stored(key, headers[key], headers.get(beside.get(key, "")))
            scales_of = [{beside[key]: key for key in keys}] * len(targets)
            if converter is not None:
                shapes = [names.own[target].shape for target in targets]
                _check_converter(converter, scales_of[0], headers, shapes)
        kind = stacks_experts(converter), isinstance(converter, StackMatrices)
        for target, pairs in zip(targets, scales_of, strict=True):
            found[target] = Fp8Parameter(pairs, headers[next(iter(pairs))], *kind)
    return found


def _scales_key(key: str, headers: dict[str, Header]) -> str | None:
    names = [key + SCALES]
    if headers[key].dtype == "F8_E4M3":
        names += [
            f"{key}_scale",  # compressed-tensors
            f"{key.removesuffix('weight')}scale",  # DeepSeek's own files
            f"{key}.weight{SCALES}",  # a family that stores a weight under its layer's name
        ]
    return next((name for name in names if name in headers), None)


def _check_stored(key: str, weight: Header, scales: Header | None) -> None:
    if weight.dtype != "F8_E4M3":
        raise ValueError(
            f"{CALL}: {key} has dtype {weight.dtype}, but has scales or is stacked with FP8 "
            "weights; only e4m3 data with scales are supported"
        )
    if scales is None:
        name = key.rpartition(".")[2] + SCALES
        raise ValueError(f"{CALL}: {key} is in FP8 but has no {name}; the file is incomplete")
    if scales.dtype not in _SCALE_TYPES or len(weight.shape) not in (2, 3):
        raise ValueError(
            f"{CALL}: {key} has shape {list(weight.shape)} and {scales.dtype} scales; "
            f"it must be a matrix or a stack, with scales in one of {list(_SCALE_TYPES)}"
        )


def _check_converter(
    converter: Any, scales_of: dict[str, str], headers: dict[str, Header], shapes: list[Any]
) -> None:
    scales, key = next(iter(scales_of.items()))
    if stacks_experts(converter):
        if len(scales_of) != (expected := shapes[0][0] * len(converter.source_patterns)):
            raise ValueError(
                f"{CALL}: the stack that begins with {key} has {len(scales_of)} matrices, not "
                f"{expected}; the file is incomplete"
            )
        return
    # More rows of scales than one matrix has: its parts were quantized before they were joined.
    rows_apart = sum(blocks(shape[0]) for shape in shapes)
    is_joined = headers[scales].shape[0] == rows_apart > blocks(headers[key].shape[0])
    shapes = [*shapes, *(headers[each].shape for each in scales_of.values())]
    if not (keeps_blocks(converter, shapes) or (is_joined and keeps_blocks(converter, []))):
        raise ValueError(
            f"{CALL}: transformers rearranges {key} with {converter.operations}, which breaks up "
            "its blocks; load the model with transformers in BF16, then call octile.convert"
        )
