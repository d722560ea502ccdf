"""Calls transformers' `from_pretrained` so that it uses Octile's quantizer."""

import copy
import importlib.util
from pathlib import Path
from typing import Any

import torch
import transformers

from octile.nn._fusion.classes import fuse
from octile.nn._layer import Layer
from octile.nn._transformers.checkpoint import CALL
from octile.nn._transformers.conversion import describe
from octile.nn._transformers.description import METHOD, checked

# The options that say where the files are, and those that are the model's though a config has them.
_FOR_BOTH = (
    "cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision",
    "subfolder", "token", "trust_remote_code",
)  # fmt: skip
_FOR_MODEL = ("attn_implementation", "experts_implementation", "torch_dtype")
_REFUSED = {
    "quantization_config": "the checkpoint's own is used",
    **dict.fromkeys(
        ("distributed_config", "tp_plan", "tp_size"),
        "load the model, and then call fully_shard or parallelize_module",
    ),
}


def load(
    source: Any, device: Any, dtype: Any, trainable: bool, model_class: Any, options: dict[str, Any]
) -> Any:
    for name in _REFUSED.keys() & options.keys():
        raise ValueError(f"{CALL}: {name} is {options[name]!r}, but is not taken; {_REFUSED[name]}")
    if device is not None and options.get("device_map") is not None:
        raise ValueError(f"{CALL}: device is {device!r} but there is a device_map too; drop one")
    wants_report = options.pop("output_loading_info", False)
    config, options = _read_config(source, options)
    stated = getattr(config, "quantization_config", None)
    stated = stated or getattr(config.get_text_config(decoder=True), "quantization_config", None)
    stated = checked(source, stated)
    config.quantization_config = {"quant_method": METHOD, "stated": stated}

    saved_class = getattr(transformers, (config.architectures or [""])[0], None)
    if model_class is None:
        is_remote = options.get("trust_remote_code") and hasattr(config, "auto_map")
        model_class = (not is_remote and saved_class) or transformers.AutoModelForCausalLM
    dtype = dtype or options.pop("torch_dtype", None) or "auto"
    if device is not None and importlib.util.find_spec("accelerate") is not None:
        options["device_map"], device = {"": device}, None  # which spares a stop on the CPU
    config.quantization_config["trainable"] = trainable
    # Hub kernels may replace a whole expert layer, and read its weights' memory as BF16.
    options.setdefault("use_kernels", False)
    with torch.device("cpu"):
        model, report = model_class.from_pretrained(
            source, config=config, output_loading_info=True,
            dtype=(config.dtype or torch.bfloat16) if dtype == "auto" else dtype, **options,
        )  # fmt: skip

    # Another class may have a new head, but the checkpoint's own must be all there.
    is_saved_class = type(model) is saved_class or not config.architectures
    if (missing := sorted(report["missing_keys"])) and is_saved_class:
        raise ValueError(f"{CALL}: {source} lacks {', '.join(missing[:3])}; the file is incomplete")
    if device is not None:
        model.to(device)
    for layer in model.modules() if trainable else ():
        for name in layer._formats if isinstance(layer, Layer) else ():
            layer._thaw(name)
    fuse(model)
    describe(model)
    return (model, report) if wants_report else model


def _read_config(source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the options that are left, since some may set the config's attributes."""
    config = options.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        return copy.deepcopy(config), options
    folder = Path(config or source, options.get("subfolder") or "")
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise ValueError(
            f"{CALL}: {folder} holds only an adapter; load its base model, "
            "and then call load_adapter or peft.PeftModel.from_pretrained"
        )
    kept = {name: options[name] for name in (*_FOR_BOTH, *_FOR_MODEL) if name in options}
    offered = {name: value for name, value in options.items() if name not in _FOR_MODEL}
    config, rest = transformers.AutoConfig.from_pretrained(
        config or source, return_unused_kwargs=True, **offered
    )
    return config, {name: options[name] for name in rest if name in options} | kept
