"""`save_pretrained` for a model that has FP8 weights."""

import copy
from collections.abc import Callable
from inspect import BoundArguments
from typing import Any

import torch

from octile.nn._transformers.description import describe_in, source_of
from octile.nn._transformers.entries import file_entries, replaced
from octile.nn._transformers.readers import reader_settings, with_true_scale_format


def save(original: Callable[..., Any], call: BoundArguments) -> Any:
    """Hands transformers' own method finished entries, and a config that describes them."""
    arguments, model = call.arguments, call.arguments["self"]
    if arguments.get("distributed_checkpoint"):
        raise ValueError(
            "save_pretrained: distributed_checkpoint is set, but the model has FP8 weights; "
            "save it whole, or use torch.distributed.checkpoint"
        )
    given = arguments.get("state_dict")
    state = model.state_dict(keep_vars=True) if given is None else dict(given)
    entries = file_entries(model, state, arguments.get("save_original_format", True))

    config = copy.deepcopy(model.config)
    describe_in(config, model)
    if (settings := getattr(config, "quantization_config", None)) is not None:
        settings = with_true_scale_format(settings, entries.tensors)
        if source_of(model) is None:
            settings |= reader_settings(model, entries, settings)
        config.quantization_config = settings
    # The entries are whole already, and transformers would gather others in their place.
    was_sharded = vars(config).pop("distributed_config", None) is not None

    arguments.update(state_dict=entries.tensors, save_original_format=False)
    with replaced(model, config=config, hf_quantizer=None):
        result = original(*call.args, **call.kwargs)
    if was_sharded:
        torch.distributed.barrier()
    return result
