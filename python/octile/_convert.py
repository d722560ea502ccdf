"""Moves a model's linear layers and expert blocks to FP8."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from octile.nn._expert_blocks import adopt_experts, is_expert_block, obstacle
from octile.nn._expert_weights import Stack
from octile.nn._experts import Experts
from octile.nn._layers import adopt
from octile.nn._pretrained import describe_in_config
from octile.nn._weights import PLAIN_DTYPES, WeightedLayer, quantize_weight

_Model = TypeVar("_Model", bound=Module)
_Filter = Callable[[str, Module], bool]

_HEAD_NAMES = ("lm_head", "head", "classifier", "score", "output")


def _is_convertible(layer: Module) -> bool:
    # A subclass may compute something else, and pruning replaces the parameter with a result.
    is_plain = type(layer) is torch.nn.Linear and type(layer.weight) is Parameter
    return is_plain or isinstance(layer, WeightedLayer)


def _heads(model: Module) -> set[object]:
    heads: set[object] = {child for name, child in model.named_children() if name in _HEAD_NAMES}
    embeddings = {part.weight for part in model.modules() if isinstance(part, torch.nn.Embedding)}
    for part in model.modules():
        if hasattr(part, "get_output_embeddings"):
            heads.add(part.get_output_embeddings())  # type: ignore[operator]
        if _is_convertible(part) and part.weight in embeddings:
            heads.add(part)
    return heads


def _choose_experts(model: Module, filter: _Filter | None) -> dict[str, Module]:
    chosen: dict[str, Module] = {}
    for name, block in model.named_modules():
        if not (isinstance(block, Experts) or is_expert_block(block)):
            continue
        try:
            if filter is not None and not filter(name, block):
                continue
            reason = None if isinstance(block, Experts) else obstacle(block)
        except AttributeError as error:
            # A filter may be written for linear layers alone, and ask for `in_features`, say.
            if error.obj is not block:
                raise
            reason = f"filter asked for its {error.name}, which expert blocks do not have"
        if reason is None:
            chosen[name] = block
        else:
            warnings.warn(f"convert: {name!r} is left alone, since {reason}", stacklevel=3)
    return chosen


def _check(name: str, layer: Module, trainable: bool) -> None:
    if isinstance(layer, (WeightedLayer, Experts)) and not layer.trainable:
        if trainable:
            raise ValueError(
                f"convert: trainable is set but {name!r} holds FP8 weights only; "
                "load its state_dict into a trainable layer, or leave it out with filter"
            )
        return
    for weight in [layer.weight] if _is_convertible(layer) else layer.parameters():
        if weight.dtype not in PLAIN_DTYPES:
            raise ValueError(
                f"convert: {name!r} has dtype {weight.dtype}; "
                "cast it to bfloat16, float16 or float32, or leave it out with filter"
            )


def _drop_master_weights(layers: list[WeightedLayer]) -> None:
    """One weight at a time, so that memory falls as it goes. Shared weights stay shared."""
    users: dict[Tensor, list[WeightedLayer]] = {}
    for layer in layers:
        if layer.trainable:
            users.setdefault(layer.weight, []).append(layer)
    while users:
        master, sharing = users.popitem()
        data, scales = quantize_weight(master)
        for layer in sharing:
            layer._hold_fp8(data, scales.clone())


def _drop_master_experts(blocks: list[Experts]) -> None:
    """As `_drop_master_weights`."""
    users: dict[Tensor, list[tuple[Experts, Stack]]] = {}
    for block in blocks:
        for stack in block._stacks() if block.trainable else ():
            users.setdefault(getattr(block, stack.name), []).append((block, stack))
    while users:
        master, sharing = users.popitem()
        data, scales = sharing[0][1].quantize(master)
        for block, stack in sharing:
            block._hold_fp8(stack, data, scales.clone())


def _leave_fused_paths(model: Module) -> None:
    """torch's encoder has a fused path that reads its layers' weights instead of calling them."""
    for part in model.modules():
        is_encoder = isinstance(part, torch.nn.TransformerEncoder)
        is_layer = isinstance(part, torch.nn.TransformerEncoderLayer)
        if (is_encoder or is_layer) and any(isinstance(m, WeightedLayer) for m in part.modules()):
            setattr(part, "use_nested_tensor" if is_encoder else "activation_relu_or_gelu", False)


def convert(
    model: _Model,
    filter: Callable[[str, Module], bool] | None = None,
    *,
    trainable: bool = False,
    include_head: bool = False,
) -> _Model:
    """Turns `model`'s `torch.nn.Linear` layers into `octile.nn.Linear`, in place, and returns it.

    The expert blocks of transformers' Qwen3-MoE and DeepSeek-V3 become `octile.nn.Experts`. Their
    routers are left alone, and so, with a warning, is a block that `Experts` cannot stand in for.

    Args:
        filter: Gets each layer's qualified name and the layer. Those it rejects are left alone. A
            block of experts counts as one layer.
        trainable: Keep the parameters as master weights. Otherwise only FP8 weights remain, in
            layers that were already Octile's too.
        include_head: Convert the output head as well.
    """
    if not isinstance(model, Module):
        raise TypeError(f"convert: model is a {type(model).__name__}; it must be a torch.nn.Module")
    if filter is not None and not callable(filter):
        raise TypeError(f"convert: filter is {filter!r}; it must be a function of (name, layer)")

    heads = set() if include_head else _heads(model)
    chosen = {
        name: layer
        for name, layer in model.named_modules()
        if _is_convertible(layer) and layer not in heads and (filter is None or filter(name, layer))
    }
    blocks = _choose_experts(model, filter)
    for name, layer in (chosen | blocks).items():
        _check(name, layer, trainable)

    layers = [part if isinstance(part, WeightedLayer) else adopt(part) for part in chosen.values()]
    experts = [
        part if isinstance(part, Experts) else adopt_experts(part) for part in blocks.values()
    ]
    _leave_fused_paths(model)
    if (layers or experts) and not trainable:
        _drop_master_weights(layers)
        _drop_master_experts(experts)
        describe_in_config(model)
    return model
