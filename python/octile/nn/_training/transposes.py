"""Keeps frozen weights' transposes, for `Recipe(keep_transposes=True)`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from octile._runtime.visibility import is_plain
from octile.nn._training.operands import Operands, products, with_quantizers_pitch
from octile.nn._training.scope import is_capturing
from octile.nn._weights.format import E4M3, as_bytes
from octile.nn._weights.weight import Fp8Weight


class _Kept(NamedTuple):
    transposes: list[Tensor]
    state: tuple[object, ...]


_kept: Any = WeakIdKeyDictionary()
"""By a weight's data, which is replaced when the weight moves."""


def forget_transposes(weight: Tensor | None) -> None:
    if type(weight) is Fp8Weight:
        _kept.pop(weight.e4m3, None)


def frozen_operands(weight: Fp8Weight) -> list[Operands] | None:
    """For each of the weight's products, or None if this call must transpose for itself."""
    data, scales = weight.e4m3, weight.scales
    # A trace or a graph would go on using the copy after the weight has been written.
    if not is_plain((data,)) or is_capturing() or data.is_inference():
        return None
    parts = products(data, weight.format)
    stream = torch.cuda.current_stream(data.device) if data.is_cuda else None
    state = data._version, scales._version, stream
    if (kept := _kept.get(data)) is None or kept.state != state:
        copies = (as_bytes(part).mT.contiguous().view(E4M3) for part in parts)
        kept = _kept[data] = _Kept(list(map(with_quantizers_pitch, copies)), state)
    triples = zip(parts, kept.transposes, scales.chunk(len(parts), 1), strict=True)
    return [((part, own), (transpose, own.mT)) for part, transpose, own in triples]
