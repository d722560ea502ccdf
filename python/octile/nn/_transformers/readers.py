"""Sees to it that transformers, on its own, either reads a saved folder right or refuses it.

It has two ways to read one, and neither notices weights that it misreads. With a GPU it puts its
FP8 layers in place of plain linear layers and experts. Otherwise, or if the config says
`dequantize`, it dequantizes each `*.weight`, and takes its blocks to be of equal size.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import FP8Experts

from octile.nn._adopt import own_class
from octile.nn._fusion.experts import find_activation
from octile.nn._linear import Linear
from octile.nn._model_experts import ModelExperts
from octile.nn._transformers.description import asks_for_powers_of_two, fp8_weights
from octile.nn._transformers.entries import Entries
from octile.nn._weights import stored
from octile.nn._weights.format import BLOCK, E8M0, WEIGHT_BLOCK, blocks
from octile.nn._weights.stored import SCALES

Settings = dict[str, Any]


def with_true_scale_format(settings: Settings, entries: dict[str, Tensor]) -> Settings:
    """A reader rounds the scales of an "ue8m0" folder, so they must all be powers of two."""
    scales = (stored.widened(value) for key, value in entries.items() if key.endswith(SCALES))
    if asks_for_powers_of_two(settings) and any(stored.narrowed(s, E8M0) is s for s in scales):
        return settings | {"scale_fmt": settings["scale_fmt"].replace("ue8m0", "float")}
    return settings


def reader_settings(model: Any, entries: Entries, settings: Settings) -> Settings:
    """What the `quantization_config` of a folder with these entries must add."""
    tensors = entries.tensors
    shapes = {key: value.shape for key, value in tensors.items() if key + SCALES in tensors}
    ragged = [key for key, shape in shapes.items() if any(map(_is_ragged, shape))]
    misread = entries.unusual + [key for key in shapes if not key.endswith(".weight")] + ragged
    # Dequantizing does stop with an error at a size that cannot be cut into equal blocks.
    stops = any(size % blocks(size) for key in ragged for size in shapes[key] if size)
    runs = all(_has_counterpart(prefix, layer) for prefix, layer, _ in fp8_weights(model))
    if runs and not (entries.unusual or entries.shared) and (stops or not misread):
        return {}
    if not misread:
        return {"dequantize": True}
    # transformers has no setting for a refusal, but it quotes a scale_fmt that it does not know.
    note = f"transformers would misread {misread[0]}, so load this with octile.nn.from_pretrained"
    return {"scale_fmt": f"{settings.get('scale_fmt', 'float')}; {note}"}


def _is_ragged(size: int) -> bool:
    return size > BLOCK and size % BLOCK != 0


def _has_counterpart(prefix: str, layer: Any) -> bool:
    """Whether the FP8 layer that transformers would put here computes the same."""
    if not isinstance(layer, ModelExperts):
        return own_class(layer) is Linear
    block: Any = layer
    if block._gate is None or block.has_bias or not prefix.endswith(".experts."):
        return False
    try:
        with torch.device("meta"):
            theirs = FP8Experts(block.config, WEIGHT_BLOCK, has_gate=block.has_gate)
    except (AttributeError, KeyError, TypeError):  # it reads the config by the usual names
        return False
    theirs.has_gate = block.has_gate
    found = find_activation(theirs, theirs.down_proj.shape[2])
    return (
        all(getattr(theirs, name).shape == block._held(name).shape for name in block._formats)
        and not (block.has_gate and theirs.down_proj.shape[2] % BLOCK)
        and found is not None
        and found.gate == block._gate._replace(quantized_apart=None)
    )
