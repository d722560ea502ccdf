"""Decides which expert layers are Octile's.

A platform's `get_moe_backends` is vLLM's way to add experts. But it would offer Octile to layers of
every format, with a warning for each refusal, and ahead of a DeepGEMM that the user asked for.
"""

from typing import Any

from vllm.model_executor.layers.fused_moe.oracle.fp8 import (
    Fp8MoeBackend,
    Fp8MoEKernelOracle,
    pad_tp_shard_to_weight_blocks,
)
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

from octile._operands import BLOCK
from octile.integrations._device import device_refusal
from octile.integrations._ledger import EXPERTS
from octile.integrations.vllm import shards, transfers
from octile.integrations.vllm.experts import OctileExperts, OctileRegroupedExperts, gate_of
from octile.integrations.vllm.settings import architectures, chosen_by, ledger

_KEYS = kFp8Static128BlockSym, kFp8Dynamic128Sym
# These put steps or kernels of their own inside vLLM's experts.
_MODELS_WITH_OWN_EXPERTS = ("Ergo", "Glm5Next", "MuseSpark", "Zaya")


def _refusal(config: Any) -> str | None:
    """For a layer in Octile's format."""
    if config.moe_backend != "auto":
        return f"--moe-backend is {config.moe_backend}"
    if cause := chosen_by("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM") or device_refusal():
        return cause
    if cause := transfers.sharing_refusal():
        return cause
    has_own = any(name.startswith(_MODELS_WITH_OWN_EXPERTS) for name in architectures())
    if has_own or config.qat_activation_key is not None:
        return "the model has steps of its own in them"
    if not gate_of(config.activation, config.swiglu_alpha, config.swiglu_beta, config.swiglu_limit):
        return f"activation {config.activation.value}"
    if not OctileExperts._supports_parallel_config(config.moe_parallel_config):
        return f"all-to-all by {config.moe_parallel_config.all2all_backend}"
    _, cause = OctileExperts.is_supported_config(
        OctileExperts, config, *_KEYS, config.activation_format
    )
    return str(cause).removeprefix("kernel does not support ") if cause else None


def _plan_shard(config: Any, block: list[int]) -> Any:
    """Runs before the experts are chosen, while the checkpoint's block size is still known.

    Returns the blocks to load and how often to repeat each scale, or None for vLLM to decide.
    """
    width = config.intermediate_size_per_partition
    if list(block) != [BLOCK, BLOCK] or width % BLOCK == 0:
        return None
    if Fp8MoEKernelOracle.maybe_skip_for_requantization_source() is not None:
        return None
    if refusal := _refusal(config) or transfers.shard_refusal(config):
        config.octile_choice = refusal
        return None
    transfers.enable()
    if config.tp_size == 1:
        config.octile_choice = OctileExperts
        return block, (1, 1)  # the checkpoint's own last block is short
    if shards.can_regroup(config):
        config.octile_choice = OctileRegroupedExperts
    elif shards.can_pad(config):
        pad_tp_shard_to_weight_blocks(config, block)
        config.octile_is_padded = True
    return None


def _choose(oracle: Any) -> type | str | None:
    """The experts, or why they are not Octile's, or None if they are nothing like block FP8."""
    config, activations = oracle.moe_config, oracle.activation_key
    planned: type | str | None = getattr(config, "octile_choice", None)
    if planned or not (activations and activations.scale.group_shape.is_per_group()):
        return planned
    # Other loaders than the one planned for may cut a short block in another way.
    if (width := config.intermediate_size_per_partition) % BLOCK:
        return f"a width of {width} on each rank"
    if (oracle.weight_key, activations) != _KEYS:
        return "not e4m3 in 128x128 blocks"
    return _refusal(config) or OctileExperts


def install() -> None:
    resolve, select = fp8.resolve_fp8_moe_weight_block_shape, Fp8MoEKernelOracle.select_oot_backend

    def resolve_with_octile(config: Any, weight_block_size: Any, *args: Any, **kwargs: Any) -> Any:
        planned = _plan_shard(config, weight_block_size)
        return planned or resolve(config, weight_block_size, *args, **kwargs)

    def select_with_octile(oracle: Any) -> Any:
        choice = _choose(oracle)
        if isinstance(choice, type):
            ledger.take(EXPERTS)
            return Fp8MoeBackend.OOT, choice
        if choice:
            ledger.leave(EXPERTS, choice)
        return select(oracle)

    fp8.resolve_fp8_moe_weight_block_shape = resolve_with_octile
    Fp8MoEKernelOracle.select_oot_backend = select_with_octile
