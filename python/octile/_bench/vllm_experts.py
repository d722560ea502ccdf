"""vLLM's Triton experts, as a peer of the whole layer."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from octile._bench.moe_layer import MoeLayer
from octile._operands import BLOCK
from octile._runtime.text import first_line

_PACKAGE = "vllm.model_executor.layers.fused_moe"


class Library(NamedTuple):
    version: str
    fused_experts: Callable[..., Tensor]
    quant_config: Callable[..., object]
    override_config: Callable[[dict[str, int] | None], Any]


@functools.cache
def load() -> Library | str:
    """The library, or why there is none."""
    try:
        return Library(
            importlib.import_module("vllm").__version__,
            importlib.import_module(f"{_PACKAGE}.fused_moe").fused_experts,
            importlib.import_module(f"{_PACKAGE}.config").fp8_w8a8_moe_quant_config,
            importlib.import_module(_PACKAGE).override_config,
        )
    except Exception as error:  # one that was built for another torch fails in many ways
        return f"vLLM cannot be imported ({first_line(error)})"


def _configs(rows_per_expert: float) -> dict[str, dict[str, int] | None]:
    """vLLM's own choice, and two tiles that suit the rows: it has tuned only some shapes."""
    if rows_per_expert <= 16:
        tiles = (16, 64), (16, 128)
    else:
        tiles = ((32, 128), (64, 128)) if rows_per_expert < 64 else ((64, 128), (128, 128))
    return {"vllm": None} | {
        f"vllm_{rows}x{cols}": {
            "BLOCK_SIZE_M": rows,
            "BLOCK_SIZE_N": cols,
            "BLOCK_SIZE_K": BLOCK,
            "GROUP_SIZE_M": 16 if rows_per_expert > rows else 1,
            "SPLIT_K": 1,
            "num_warps": 8 if rows == 128 else 4,
            "num_stages": 4 if rows < 64 else 3,
        }
        for rows, cols in tiles
    }


def _run(library: Library, layer: MoeLayer, config: dict[str, int] | None, turn: int) -> Tensor:
    (gate_up, down), (ids, shares) = layer.weights(turn), layer.choices(turn)
    try:
        with library.override_config(config):
            return library.fused_experts(
                hidden_states=layer.x,
                w1=gate_up.data,
                w2=down.data,
                topk_weights=shares,
                topk_ids=ids,
                global_num_experts=layer.all_experts,
                expert_map=layer.expert_map,
                quant_config=library.quant_config(
                    w1_scale=gate_up.scales, w2_scale=down.scales, block_shape=[BLOCK, BLOCK]
                ),
            )
    except Exception as refusal:  # its assertions and Triton's errors have no closer base
        raise RuntimeError(f"{type(refusal).__name__}: {refusal}") from refusal


def contenders(layer: MoeLayer) -> dict[str, Callable[[int], Tensor]]:
    library = load()
    if isinstance(library, str):
        return {}
    return {
        name: functools.partial(_run, library, layer, config)
        for name, config in _configs(layer.rows_per_expert).items()
    }
