"""Loads block-FP8 checkpoints through transformers."""

import os
from typing import Any

import torch

from octile.nn._transformers import is_supported, unsupported


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    trainable: bool = False,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a block-FP8 model of transformers, with `octile.nn`'s layers.

    Exactly the weights that are stored in FP8 stay in FP8, with the same bits.

    Args:
        source: A folder of safetensors files with a `config.json`, or a model's name on the Hub.
        device: Where the whole model goes, unless there is a `device_map`. The default is the CPU.
        dtype: The model's. The default is the checkpoint's, or bfloat16.
        trainable: Dequantize the FP8 weights into master weights of `dtype`.
        model_class: Such as `AutoModelForSequenceClassification`. The default is the checkpoint's.
        options: Those of transformers' `from_pretrained`, such as `device_map` and `revision`.
    """
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            "from_pretrained: needs transformers; pip install transformers"
        ) from error
    if not is_supported(transformers.__version__):
        raise unsupported("from_pretrained", transformers.__version__)
    from octile.nn._transformers.loading import load

    return load(source, device, dtype, trainable, model_class, options)
