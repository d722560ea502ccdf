"""Weights that leave a worker, or reach it, in another way than from a checkpoint.

vLLM assumes that each end laid them out alike. So Octile either gives and takes vLLM's own layout,
or leaves the layers to vLLM, or raises an error.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe.oracle.fp8 import refine_fp8_moe_block_shape
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import ShardedStateLoader, TensorizerLoader
from vllm.model_executor.model_loader.reload import inplace, layerwise, lifecycle
from vllm.model_executor.utils import is_sparse_patch_load

from octile._operands import BLOCK, ceil_div
from octile.integrations.vllm import shards
from octile.integrations.vllm.experts import OctileExperts, OctileRegroupedExperts

_SHARING_FORMATS = ("ipc_cache", "model_share", "modelexpress")
_SAVED_FORMATS = ("sharded_state", "runai_streamer_sharded", "tensorizer")


def _loads(formats: tuple[str, ...]) -> str | None:
    config = get_current_vllm_config_or_none()
    if config is None:
        return None
    draft = getattr(config.speculative_config, "draft_load_config", None)
    for each in filter(None, (config.load_config, draft)):
        if each.load_format in formats:
            return f"--load-format is {each.load_format}"
    return None


def sharing_refusal() -> str | None:
    """The other process may have any of vLLM's layouts, and vLLM does not ask which."""
    sharing = getattr(get_current_vllm_config_or_none(), "model_share_config", None)
    return "its weights are shared" if sharing and sharing.export else _loads(_SHARING_FORMATS)


def _refined_block(config: Any) -> int | None:
    """vLLM's own kernel would have a scale for each block of this size."""
    shape = refine_fp8_moe_block_shape(config, [BLOCK, BLOCK])
    return int(shape[0]) if shape else None


def shard_refusal(config: Any) -> str | None:
    """For experts whose width on a rank is no multiple of 128."""
    transfer = getattr(get_current_vllm_config_or_none(), "weight_transfer_config", None)
    if config.tp_size > 1 and transfer and transfer.backend == "sparse_nccl":
        return "sparse_nccl patches them in place"
    # A saved shard has vLLM's refined blocks, from which only regrouping starts.
    if _refined_block(config) and not (config.tp_size > 1 and shards.can_regroup(config)):
        return _loads(_SAVED_FORMATS)
    return None


def _choice(layer: Module) -> Any:
    is_experts = isinstance(layer, RoutedExperts)
    return getattr(layer.moe_config, "octile_choice", None) if is_experts else None


def _is_padded(layer: Module) -> bool:
    return isinstance(layer, RoutedExperts) and hasattr(layer.moe_config, "octile_is_padded")


def _holds_only_padding(layer: Any) -> bool:
    if not _is_padded(layer):
        return False
    config = layer.moe_config
    return bool(config.tp_rank * config.intermediate_size_per_partition >= config.intermediate_size)


def _clear(layer: Any) -> None:
    for stack in ("w13", "w2"):
        getattr(layer, f"{stack}_weight").data.zero_()
        getattr(layer, f"{stack}_weight_scale_inv").data.fill_(1)


def _is_regrouped(layer: Any) -> bool:
    """Not while vLLM loads it, when its scales are for smaller blocks."""
    if _choice(layer) is not OctileRegroupedExperts:
        return False
    return bool(layer.w2_weight_scale_inv.shape[1] == ceil_div(layer.moe_config.hidden_dim, BLOCK))


def _error(layer: Any, consequence: str) -> RuntimeError:
    change = "padded" if _is_padded(layer) else "reordered"
    return RuntimeError(
        f"Octile has {change} the hidden units of {layer.layer_name}, so {consequence}. Start vLLM "
        "with OCTILE_PLUGINS=0 or --enable-expert-parallel for that."
    )


def _runs(layer: Any) -> int:
    return 2 if layer.moe_config.is_act_and_mul else 1


def _reorder(layer: Any, reorder: Callable[[Tensor, int, int, int], Tensor]) -> None:
    """In place and an expert at a time, since a server has little memory to spare."""
    parts = [(layer.w13_weight, 0, _runs(layer)), (layer.w2_weight, 1, 1)]
    if layer.moe_config.has_bias:
        parts.append((layer.w13_bias, 0, _runs(layer)))
    for parameter, axis, runs in parts:
        for expert in parameter.data:
            expert.copy_(reorder(expert, layer.moe_config.tp_rank, axis, runs))


def _vllms_scales(layer: Any) -> list[tuple[Tensor, Tensor]]:
    """Each parameter of scales, and what it would hold for vLLM's own kernel."""
    config = layer.moe_config
    if (block := _refined_block(config)) is None:
        return []
    parts = (layer.w13_weight_scale_inv, 1, _runs(layer)), (layer.w2_weight_scale_inv, 2, 1)
    return [
        (scales, shards.refine_scales(scales.data, config, block, axis, runs))
        for scales, axis, runs in parts
    ]


@contextlib.contextmanager
def _in_vllms_layout(model: Module) -> Iterator[None]:
    for layer in filter(_is_padded, model.modules()):
        raise _error(layer, "this rank does not hold the shard that vLLM would save")
    with contextlib.ExitStack() as undo:
        for layer in model.modules():
            if _is_regrouped(layer):
                _reorder(layer, shards.restore_units)
                undo.callback(_reorder, layer, shards.regroup_units)
            elif _choice(layer) is not OctileExperts:
                continue
            for scales, refined in _vllms_scales(layer):
                undo.callback(setattr, scales, "data", scales.data)
                scales.data = refined
        yield


def _wrap_saver(loader: Any) -> None:
    save = loader.save_model

    @functools.wraps(save)
    def save_model(model: Module, *args: Any, **kwargs: Any) -> Any:
        with _in_vllms_layout(model):
            return save(model, *args, **kwargs)

    loader.save_model = staticmethod(save_model)


def _wrap_direct_reload() -> None:
    """It processes every weight again, also those that the update leaves as they are."""
    begin = lifecycle.begin_direct_reload

    @functools.wraps(begin)
    def begin_direct_reload(model: Module) -> None:
        layers = [(layer, _vllms_scales(layer)) for layer in filter(_is_regrouped, model.modules())]
        begin(model)
        for layer, pairs in layers:
            _reorder(layer, shards.restore_units)
            for scales, refined in pairs:
                scales.data.copy_(refined)

    lifecycle.begin_direct_reload = begin_direct_reload


def _wrap_layerwise_reload() -> None:
    """It skips a rank that holds only padding, whose zeros a sleep may have discarded."""
    finalize = layerwise.finalize_layerwise_processing

    @functools.wraps(finalize)
    def finalize_layerwise_processing(model: Module, model_config: Any) -> None:
        finalize(model, model_config)
        for layer in filter(_holds_only_padding, model.modules()):
            _clear(layer)

    layerwise.finalize_layerwise_processing = finalize_layerwise_processing


def _refuse_writes_in_place() -> None:
    load, find = RoutedExperts.weight_loader, inplace.get_parameter_for_reload

    @functools.wraps(load)
    def weight_loader(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # vLLM clears a padded expert before it writes any part of it.
        if _is_regrouped(layer) or (_is_padded(layer) and is_sparse_patch_load()):
            raise _error(layer, "they cannot be written in place, outside a reload")
        return load(layer, *args, **kwargs)

    @functools.wraps(find)
    def get_parameter_for_reload(model: Module, name: str) -> Any:
        layer = model.get_submodule(name.rpartition(".")[0])
        if _is_regrouped(layer) or _is_padded(layer):
            raise _error(layer, "they cannot be reloaded with is_checkpoint_format=False")
        return find(model, name)

    RoutedExperts.weight_loader = weight_loader
    inplace.get_parameter_for_reload = get_parameter_for_reload


@functools.cache
def enable() -> None:
    """Called once a layer's layout may not be vLLM's. Until then, none of this is needed."""
    _wrap_saver(ShardedStateLoader)
    _wrap_saver(TensorizerLoader)
    _wrap_direct_reload()
    _wrap_layerwise_reload()
    _refuse_writes_in_place()
