"""The products that a transformer makes, from its Hugging Face config.json."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from octile._measure.shape import Shape
from octile._runtime.text import first_line

_Layer = tuple[int, int]  # N and K


def _download(model: str) -> Path:
    if model.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise ValueError(f"there is no file or folder {model}")
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors share no narrower base
        raise ValueError(
            f"{model} is no file or folder, and could not be got from Hugging Face: "
            f"{first_line(error)}"
        ) from None


def _load(model: str) -> dict[str, Any]:
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        path /= "config.json"
    elif not os.path.exists(path):
        path = _download(model)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    if isinstance(config, dict):
        config = config.get("text_config", config)
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model's config")
    return config


class _Model:
    """One GPU's share of the layers."""

    def __init__(self, name: str, ranks: int) -> None:
        self._name, self._config, self._ranks = name, _load(name), ranks
        self._hidden = self._required("hidden_size")
        self.experts = self._optional("n_routed_experts", "num_local_experts", "num_experts")

    def _optional(self, *keys: str) -> int:
        """The first of these settings that the model has, or else 0."""
        for key in keys:
            if value := self._config.get(key):
                if type(value) is not int or value < 0:
                    raise ValueError(f"{self._name}: {key} is {value!r}; it must be a whole number")
                return value
        return 0

    def _required(self, *keys: str) -> int:
        if value := self._optional(*keys):
            return value
        raise ValueError(f"{self._name} has no {keys[-1]}; list its shapes yourself")

    def _share(self, size: int, what: str) -> int:
        if size % self._ranks:
            raise ValueError(
                f"tensor_parallel is {self._ranks}; it must divide {self._name}'s {size} {what}"
            )
        return size // self._ranks

    def _mlp(self, width: int) -> tuple[_Layer, _Layer, _Layer]:
        """The gate or up layer alone, the two fused, and the down layer."""
        width = self._share(width, "MLP columns")
        return (width, self._hidden), (2 * width, self._hidden), (self._hidden, width)

    def _attention(self) -> list[_Layer]:
        hidden, all_heads = self._hidden, self._required("num_attention_heads")
        heads = self._share(all_heads, "heads")
        if self._optional("kv_lora_rank"):
            return self._latent_attention(heads)
        head = self._optional("head_dim") or hidden // all_heads
        kv_heads = max(1, (self._optional("num_key_value_heads") or all_heads) // self._ranks)
        q, kv = heads * head, kv_heads * head
        return [(q, hidden), (kv, hidden), (q + 2 * kv, hidden), (hidden, q)]

    def _latent_attention(self, heads: int) -> list[_Layer]:
        keys = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        kv_rank, rope, nope, value = map(self._required, keys)
        hidden, q_rank = self._hidden, self._optional("q_lora_rank")
        down = [q_rank, kv_rank + rope, q_rank + kv_rank + rope]
        return [
            *((n, hidden) for n in down if n),
            (heads * (nope + rope), q_rank or hidden),
            (heads * (nope + value), kv_rank),
            (hidden, heads * value),
        ]

    def _expert_width(self) -> int:
        return self._required("moe_intermediate_size", "intermediate_size")

    def dense_layers(self) -> Iterator[_Layer]:
        yield from self._attention()
        has_dense_mlps = (
            self._optional("first_k_dense_replace")
            or self._optional("decoder_sparse_step") > 1
            or self._config.get("mlp_only_layers")
        )
        if not self.experts or has_dense_mlps:
            yield from self._mlp(self._required("intermediate_size"))
        if shared := self._optional("n_shared_experts"):
            yield from self._mlp(shared * self._expert_width())
        if width := self._optional("shared_expert_intermediate_size"):
            yield from self._mlp(width)

    def expert_shapes(self, tokens: int) -> list[Shape]:
        """Empty while most experts would be idle."""
        rows = round(tokens * self._required("num_experts_per_tok") / self.experts)
        layers = zip(
            ("gated", "contiguous", "contiguous"), self._mlp(self._expert_width()), strict=True
        )
        return [Shape(op, self.experts, rows, n, k) for op, (n, k) in layers if rows]


def model_shapes(name: str, tokens: Sequence[int], tensor_parallel: int) -> list[Shape]:
    """Has the projections both apart, as transformers runs them, and fused, as engines do."""
    model = _Model(name, tensor_parallel)
    shapes = [Shape("dense", 1, m, n, k) for n, k in model.dense_layers() for m in tokens]
    if model.experts:
        shapes += [shape for count in tokens for shape in model.expert_shapes(count)]
    return list(dict.fromkeys(shapes))
