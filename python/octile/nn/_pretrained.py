"""Block-FP8 checkpoints in the Hugging Face layout."""

import importlib
import json
import os
import re
import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from octile.nn._autograd import WEIGHT_BLOCK
from octile.nn._expert_blocks import adopt_experts, is_expert_block, obstacle, stacks_of
from octile.nn._expert_weights import SCALES_SUFFIX
from octile.nn._experts import Experts
from octile.nn._layers import adopt
from octile.nn._weights import E4M3, SCALES, WeightedLayer, quantize_weight

_CALL = "from_pretrained"
_FORMAT = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": list(WEIGHT_BLOCK),
}


def _holds_fp8(layer: object) -> bool:
    return isinstance(layer, (WeightedLayer, Experts)) and not layer.trainable


def _could_hold_fp8(layer: Module) -> bool:
    return isinstance(layer, (torch.nn.Linear, WeightedLayer, Experts)) or is_expert_block(layer)


def describe_in_config(model: Any) -> None:
    """Makes a transformers model's `save_pretrained` say which weights are in FP8."""
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    others = [
        name
        for name, layer in model.named_modules()
        if _could_hold_fp8(layer) and not _holds_fp8(layer)
    ]
    model.config.quantization_config = {**_FORMAT, "modules_to_not_convert": others}
    if hasattr(model, "get_output_embeddings") and _holds_fp8(model.get_output_embeddings()):
        model.config.tie_word_embeddings = False


def _need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"{_CALL}: needs {package}; pip install transformers") from error


def _check_format(source: object, stated: dict[str, Any] | None) -> None:
    if stated is None:
        raise ValueError(
            f"{_CALL}: {source} has no quantization_config; "
            "load it with transformers, then call octile.convert"
        )
    optional = {"fmt": "e4m3", "activation_scheme": "dynamic"}
    for key, expected in _FORMAT.items():
        if (value := stated.get(key, optional.get(key))) != expected:
            raise ValueError(
                f"{_CALL}: {source} has {key} = {value!r}; only {expected!r} is supported"
            )


def _read_tensors(folder: Path, device: torch.device) -> dict[str, Tensor]:
    index, files = folder / "model.safetensors.index.json", ["model.safetensors"]
    if index.exists():
        files = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    tensors = {}
    for file in files:
        tensors.update(_need("safetensors.torch").load_file(folder / file, str(device)))
    return tensors


def _build_without_weights(config: Any, dtype: torch.dtype) -> Any:
    """Parameters go to the meta device. Buffers stay real, since checkpoints leave some out."""
    builder = threading.get_ident()

    def to_meta(module: Module, name: str, parameter: Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != builder:  # the hook is process-wide
            return None
        return Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return _need("transformers").AutoModelForCausalLM.from_config(config, dtype=dtype)


def _convert_stored_experts(model: Module, tensors: dict[str, Tensor], trainable: bool) -> None:
    """Also stacks the experts in `tensors`, a block at a time, so that only one is held twice."""
    blocks = {name: part for name, part in model.named_modules() if is_expert_block(part)}
    for name, block in blocks.items():
        stacks = stacks_of(block)
        for stack in stacks:
            stack.gather(_CALL, tensors, f"{name}.")
        in_fp8 = [f"{name}.{stack.scales_name}" in tensors for stack in stacks]
        if not any(in_fp8):
            continue
        reason = obstacle(block) if all(in_fp8) else "only some of its projections are in FP8"
        if reason is not None:
            raise ValueError(
                f"{_CALL}: the checkpoint has FP8 weights for {name}, but {reason}; "
                "build that layer from octile.nn and use load_state_dict"
            )
        experts = adopt_experts(block)
        if not trainable:
            experts._drop_master_weights()


def _drop_unused(model: Module, tensors: dict[str, Tensor]) -> None:
    """Drops what transformers too leaves out, such as DeepSeek-V3's layer for drafting tokens."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    own = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    for name in list(tensors):
        is_own = name.removesuffix(SCALES_SUFFIX) in own
        if not is_own and any(re.search(pattern, name) for pattern in patterns):
            del tensors[name]


def _convert_stored_layers(model: Module, tensors: dict[str, Tensor], trainable: bool) -> None:
    layers = dict(model.named_modules())
    for name in (key.removesuffix(f".{SCALES}") for key in tensors if key.endswith(f".{SCALES}")):
        if type(layers.get(name)) is not torch.nn.Linear:
            raise ValueError(
                f"{_CALL}: the checkpoint has FP8 weights for {name}, which is not a "
                f"torch.nn.Linear in {type(model).__name__}; build that layer from octile.nn "
                "and use load_state_dict"
            )
        layer = adopt(layers[name])
        if not trainable:
            layer._hold_fp8(*quantize_weight(layer.weight))


def _assign(model: Module, tensors: dict[str, Tensor]) -> None:
    """Gives the model the checkpoint's own tensors. Tied parameters are stored once."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded: dict[Tensor, Parameter] = {}
    for name, empty in parameters.items():
        if name in tensors and tensors[name].dtype != E4M3:
            value = Parameter(tensors[name].to(empty.dtype), empty.requires_grad)
            tensors[name] = loaded.setdefault(empty, value)
    for name, empty in parameters.items():
        if empty in loaded:
            tensors[name] = loaded[empty]
        elif name in tensors and name + SCALES_SUFFIX not in tensors:
            raise ValueError(
                f"{_CALL}: {name} is in FP8 but has no {SCALES}; the file is incomplete"
            )
    model.load_state_dict(tensors, assign=True)


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    trainable: bool = False,
) -> Any:
    """Loads a block-FP8 causal language model of transformers, with `octile.nn`'s layers.

    Exactly the linear layers and expert blocks that are stored in FP8 are converted, and their
    bits are kept.

    Args:
        source: A folder of safetensors files with a `config.json`, or a model's name on the Hub.
        dtype: For everything that is not in FP8. The default is the checkpoint's, or bfloat16.
        trainable: Dequantize the FP8 weights into master weights of `dtype`.
    """
    transformers = _need("transformers")
    config = transformers.AutoConfig.from_pretrained(source)
    _check_format(source, getattr(config, "quantization_config", None))
    folder = Path(source)
    if not folder.is_dir():
        download = _need("huggingface_hub").snapshot_download
        folder = Path(download(str(source), allow_patterns=["*.json", "*.safetensors"]))
    if trainable:
        del config.quantization_config

    model = _build_without_weights(config, dtype or config.dtype or torch.bfloat16)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    tensors = _read_tensors(folder, torch.device(device))
    _convert_stored_experts(model, tensors, trainable)
    _drop_unused(model, tensors)
    _convert_stored_layers(model, tensors, trainable)
    _assign(model, tensors)
    return model.to(device).eval()
