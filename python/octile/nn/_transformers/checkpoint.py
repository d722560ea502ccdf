"""Which of a model's weights a checkpoint has in FP8, from the headers of its files alone."""

import copy
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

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


def fp8_parameters(
    model: Any, headers: dict[str, Header], conversions: list[Any]
) -> dict[str, Fp8Parameter]:
    conversions = copy.deepcopy(conversions)  # they remember whether they were used
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    own, prefix = model.state_dict(), model.base_model_prefix

    def destination(key: str, converters: list[Any]) -> tuple[str, Any]:
        target, pattern = rename_source_key(key, renamings, converters, prefix, own)
        return (
            (key, None) if target not in own and key in own else (target, converter_of.get(pattern))
        )

    beside = {key: scales for key in headers if (scales := _scales_key(key, headers))}
    sources, elsewhere = defaultdict(list), {}
    for key in headers.keys() - beside.values():
        if key.endswith(SCALES):
            # transformers may have renamed or joined weights on saving, and left their scales.
            elsewhere[destination(key.removesuffix(SCALES), [])[0]] = key
        elif (place := destination(key, converters))[0] in own:
            sources[place].append(key)

    found = {}
    for (first, converter), keys in sources.items():
        if not any(headers[key].dtype.startswith("F8") or key in beside for key in keys):
            continue
        keys.sort()
        patterns = converter.target_patterns if converter else [first]
        targets = [first.replace(patterns[0], pattern) for pattern in patterns]
        travel = {beside[key]: key for key in keys if key in beside}
        is_left = not travel and all(target in elsewhere for target in targets)
        for key in keys:
            _check_stored(
                key, headers[key], headers.get(elsewhere[first] if is_left else beside.get(key, ""))
            )
        if converter is not None and not is_left:
            _check_converter(converter, travel, headers, [own[target].shape for target in targets])
        kind = stacks_experts(converter), isinstance(converter, StackMatrices)
        for target in targets:
            pairs = (
                {elsewhere[target]: elsewhere[target].removesuffix(SCALES)} if is_left else travel
            )
            found[target] = Fp8Parameter(pairs, headers[next(iter(pairs))], *kind)
    return found


def _scales_key(key: str, headers: dict[str, Header]) -> str | None:
    """Hugging Face's name; or compressed-tensors', DeepSeek's, or one under a key named for a layer."""
    names = [key + SCALES]
    if headers[key].dtype == "F8_E4M3":
        names += [f"{key}_scale", f"{key.removesuffix('weight')}scale", f"{key}.weight{SCALES}"]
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
    is_joined = (
        headers[scales].shape[0]
        == sum(blocks(shape[0]) for shape in shapes)
        > blocks(headers[key].shape[0])
    )
    shapes = [*shapes, *(headers[each].shape for each in scales_of.values())]
    if not (keeps_blocks(converter, shapes) or (is_joined and keeps_blocks(converter, []))):
        raise ValueError(
            f"{CALL}: transformers rearranges {key} with {converter.operations}, which breaks up "
            "its blocks; load the model with transformers in BF16, then call octile.convert"
        )
