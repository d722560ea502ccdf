"""What transformers' conversions between a checkpoint and a model mean for blocks of scales."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
)

from octile.nn._model_experts import expert_formats, is_expert_block
from octile.nn._weights.format import BLOCK, blocks
from octile.nn._weights.matrices import PROJECTIONS


def stacks_experts(conversion: object) -> bool:
    """Whether it only stacks experts' matrices, gate before up. Their scales stack alike."""
    kinds = [type(operation) for operation in getattr(conversion, "operations", ())]
    return kinds in ([MergeModulelist], [MergeModulelist, Concatenate])


def keeps_blocks(converter: Any, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether it does right by the scales of weights of these shapes, as well as by their data."""

    def keeps(operation: Any) -> bool:
        if isinstance(operation, Transpose):
            # It may go by the shape, which must then be square for both or for neither.
            ends = (shape[-2:] for shape in shapes if operation.check_dims)
            return all((a == b) == (blocks(a) == blocks(b)) for a, b in ends)
        is_cut = type(operation).__name__ in ("Chunk", "Concatenate", "Split")
        return is_cut and all(shape[operation.dim] % BLOCK == 0 for shape in shapes)

    return stacks_experts(converter) or all(map(keeps, converter.operations))


class StackMatrices(WeightConverter):
    """Stacks experts that are stored as in `Experts.state_dict`, whatever the family's own way."""

    __slots__ = ()


def with_stacked_matrices(conversions: list[Any], model: Any) -> list[Any]:
    stacks = {
        (path.rpartition(".")[2], stack)
        for path, block in model.named_modules()
        if is_expert_block(block)
        for stack in expert_formats(block)
    }
    known, added = {pattern for each in conversions for pattern in each.source_patterns}, []
    for block, stack in sorted(stacks):
        sources = [rf"\.{re.escape(block)}.*.{part}.weight" for part in PROJECTIONS[stack]]
        if known.isdisjoint(sources):
            operations = [MergeModulelist(0), Concatenate(1)][: len(sources)]
            added.append(StackMatrices(sources, f".{block}.{stack}", operations))
    return conversions + added
