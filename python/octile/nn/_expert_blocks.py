"""Recognizes the expert blocks of transformers' models, and turns them into `Experts`."""

from typing import Any

from torch.nn import Module, Parameter

from octile.nn._expert_weights import DOWN, GATE_UP, Stack, stacks
from octile.nn._experts import Experts

# By name, so that transformers is never imported. Look-alikes differ in ways that no attribute
# shows, such as clamps inside the activation, and so may subclasses.
_BLOCKS = (
    "transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Experts",
    "transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts",
)
_SILU = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")
_LAYOUT = {
    "has_gate": True,
    "has_bias": False,
    "has_post_expert_norm": False,
    "is_transposed": False,
    "is_concatenated": True,
}


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def is_expert_block(module: Module) -> bool:
    return _class_name(module) in _BLOCKS


def stacks_of(block: Any) -> tuple[Stack, Stack]:
    return stacks(*block.down_proj.shape)


def _has_known_weights(block: Any) -> bool:
    # Sharded and parametrized weights are not plain parameters.
    shapes = {
        name: value.shape if type(value) is Parameter else None
        for name, value in block.named_parameters()
    }
    if shapes.keys() != {GATE_UP, DOWN} or block.down_proj.ndim != 3 or not block.down_proj.numel():
        return False
    return shapes == {stack.name: stack.shape for stack in stacks_of(block)}


def obstacle(block: Module) -> str | None:
    """Why `Experts` cannot stand in for an expert block, if it cannot."""
    activation = getattr(block, "act_fn", None)
    if _class_name(activation) not in _SILU:
        return f"its activation is {type(activation).__name__}, not SiLU"
    is_usual = all(getattr(block, flag, usual) == usual for flag, usual in _LAYOUT.items())
    if not is_usual or not _has_known_weights(block):
        return f"its weights are not just {GATE_UP} [E, 2 * I, H] and {DOWN} [E, H, I]"
    if "forward" in vars(block):
        return "its forward method has been replaced"
    return None


def adopt_experts(block: Module) -> Experts:
    """Turns an expert block into a trainable `Experts`, as `adopt` does a linear layer."""
    del block.act_fn
    block.__class__ = Experts
    assert isinstance(block, Experts)
    block._take_master_weights()
    return block
