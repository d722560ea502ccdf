"""Block-FP8 checkpoints with seeded random weights, and their logits in FP32 from transformers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

_SHARED = {
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "head_dim": 128,
    "vocab_size": 8192,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
# Eight layers of Qwen3-8B and of Qwen3-30B-A3B, with a small vocabulary.
MODELS: dict[str, dict[str, Any]] = {
    "dense": _SHARED
    | {"model_type": "qwen3", "hidden_size": 4096, "num_key_value_heads": 8}
    | {"intermediate_size": 12288},
    "moe": _SHARED
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_key_value_heads": 4}
    | {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    | {"norm_topk_prob": True},
}
CHECK = "check.pt"  # beside a checkpoint: some prompts, and their logits in FP32
_BLOCK = 128


def _round_to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Leaves in `matrix` what the returned data and scales stand for."""
    blocks = matrix.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    data = (blocks / scales).to(torch.float8_e4m3fn)
    blocks.copy_(data.float() * scales)
    return data.reshape(matrix.shape), scales[:, 0, :, 0]


def _as_in_checkpoints(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of `weight`. transformers stacks the experts, and joins their gate and up."""
    if weight.ndim < 3:
        yield name, weight
        return
    owner, _, stack = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    for expert, matrices in enumerate(weight):
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
            yield f"{owner}.{expert}.{part}.weight", matrix


@torch.no_grad()
def write_checkpoint(folder: Path, settings: dict[str, Any], device: str) -> Any:
    """Returns an FP32 model whose weights have exactly the checkpoint's values."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=torch.float32, experts_implementation="eager"
        )
    tensors, unquantized = {}, []
    for whole_name, whole in model.named_parameters():
        for name, weight in _as_in_checkpoints(whole_name, whole):
            if name.endswith("_proj.weight"):
                tensors[name], tensors[f"{name}_scale_inv"] = _round_to_fp8(weight)
                continue
            if weight.ndim == 1:  # norms start as ones, which would hide a missing weight
                weight.uniform_(0.5, 1.5)
            else:
                unquantized.append(name.removesuffix(".weight"))
            tensors[name] = weight.bfloat16()
            weight.copy_(tensors[name])
    description = settings | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    description["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
        "modules_to_not_convert": unquantized,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(description))
    on_host = {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
    safetensors.torch.save_file(on_host, folder / "model.safetensors")
    return model.eval()


def logit_error(actual: Tensor, expected: Tensor) -> float:
    """Relative, over all rows. Each row's mean is taken out, so log-probabilities will do."""
    actual, expected = (each.double() - each.double().mean(-1, True) for each in (actual, expected))
    return float((actual - expected).norm() / expected.norm())
