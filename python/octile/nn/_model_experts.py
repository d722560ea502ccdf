"""The expert blocks of transformers' models, as `Experts`.

A class under `use_experts_implementation` declares how its weights are laid out, and promises that
it computes nothing but its two products, `_apply_gate` or `act_fn`, and perhaps a norm.
"""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

from octile.nn._experts import Experts
from octile.nn._fusion.experts import find_activation
from octile.nn._fusion.trial import home_of
from octile.nn._weights.format import Format
from octile.nn._weights.stored import SCALES

_COMMON_INTERFACE = "transformers.integrations.moe"


def is_expert_block(module: Module) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def expert_formats(block: Any) -> dict[str, Format]:
    down = Format(transposed=block.is_transposed)
    if not block.has_gate:
        return {"up_proj": down, "down_proj": down}
    gate_up = down._replace(interleaved=not block.is_concatenated, halves=True)
    return {"gate_up_proj": gate_up, "down_proj": down}


def expert_obstacle(block: Any, original: type[Module]) -> str | None:
    """Why `Experts` cannot stand in for a block, if it cannot."""
    if home_of(original.forward) != _COMMON_INTERFACE:
        return "it overrides the forward method of transformers' common interface"
    up, down = expert_formats(block)
    expected = {up, down} | ({f"{up}_bias", f"{down}_bias"} if block.has_bias else set())
    names = {name.removesuffix(SCALES) for name, _ in block.named_parameters(recurse=False)}
    if names != expected:
        return f"its parameters are not just {', '.join(sorted(expected))}"
    first, second = (getattr(block, name) for name in (up, down))
    if first.ndim == second.ndim == 3 and second.numel():
        experts, hidden, width = _sizes(block)
        shape = (2 if block.has_gate else 1) * width, hidden
        if first.shape == (experts, *(shape[::-1] if block.is_transposed else shape)):
            return None
    return f"{up} is {list(first.shape)} and {down} {list(second.shape)}, which do not fit"


def _sizes(block: Any) -> tuple[int, int, int]:
    experts, rows, columns = block.down_proj.shape
    return (experts, columns, rows) if block.is_transposed else (experts, rows, columns)


class ModelExperts(Experts):
    """Goes before a block's own class, whose attributes it uses."""

    _original: ClassVar[type[Module]]

    def _take_over(self, formats: dict[str, Format]) -> None:
        super()._take_over(formats)
        for name, size in zip(
            ("num_experts", "hidden_size", "intermediate_size"), _sizes(self), strict=True
        ):
            vars(self).setdefault(name, size)
        self._probed = find_activation(self, _sizes(self)[2])
        gate, format = self._probed and self._probed.gate, formats.get("gate_up_proj")
        if gate is not None and format is not None:
            # Stacks that were stored with gate and up interleaved stay so, and `moe` needs halves.
            has_halves = format.interleaved or self.is_concatenated
            gate = gate._replace(quantized_apart=format.halves) if has_halves else None
        self._gate = gate

    def _has_probed_activation(self) -> bool:
        return self._probed is not None and self._probed.holds_for(self)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        own = type(self)._original.forward
        if home_of(own) != _COMMON_INTERFACE:  # other code has patched the class
            y: Tensor = own(self, hidden_states, top_k_index, top_k_weights)
            return y
        return super().forward(hidden_states, top_k_index, top_k_weights)

    def _activate(self: Any, sums: Tensor) -> Any:
        return self._apply_gate(sums) if self.has_gate else self.act_fn(sums)

    def _finish(self: Any, outputs: Tensor, ids: Tensor) -> Any:
        if not getattr(self, "has_post_expert_norm", False):
            return outputs
        return self._apply_post_expert_norm(outputs, ids.clamp(max=self.num_experts - 1))
