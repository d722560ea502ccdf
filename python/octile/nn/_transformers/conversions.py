"""What transformers' conversions between a checkpoint and a model mean for blocks of scales."""

import re
from collections.abc import Iterable
from typing import Any

from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
)

from octile.nn._weights.format import BLOCK
from octile.nn._weights.matrices import PROJECTIONS


def stacks_experts(conversion: object) -> bool:
    """Whether it only stacks experts' matrices, gate before up. Their scales stack alike."""
    kinds = [type(operation) for operation in getattr(conversion, "operations", ())]
    return kinds in ([MergeModulelist], [MergeModulelist, Concatenate])


def keeps_blocks(converter: Any, shapes: Iterable[tuple[int, ...]]) -> bool:
    """Whether it does right by the scales of weights of these shapes, as well as by their data."""
    operations = converter.operations
    if stacks_experts(converter) or all(type(each) is Transpose for each in operations):
        return True
    cuts = all(
        type(each) in (Chunk, Concatenate) or type(each).__name__ == "Split" for each in operations
    )
    return cuts and all(shape[each.dim] % BLOCK == 0 for shape in shapes for each in operations)


class StackMatrices(WeightConverter):
    """Stacks experts that are stored as in `Experts.state_dict`, whatever the family's own way."""

    __slots__ = ()


def stack_matrices(block_name: str, stack: str) -> StackMatrices:
    sources = [rf"\.{re.escape(block_name)}.*.{part}.weight" for part in PROJECTIONS[stack]]
    operations = [MergeModulelist(0), Concatenate(1)][: len(sources)]
    return StackMatrices(sources, f".{block_name}.{stack}", operations)
