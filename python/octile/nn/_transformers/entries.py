"""The tensors that a model with FP8 weights saves, under the names that its family uses."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from octile.nn._experts import Experts
from octile.nn._layer import Layer
from octile.nn._offload import offloading_hook
from octile.nn._transformers.conversions import StackMatrices, keeps_blocks, stacks_experts
from octile.nn._transformers.description import fp8_weights, source_of
from octile.nn._weights import stored
from octile.nn._weights.distributed import gathered
from octile.nn._weights.format import Format
from octile.nn._weights.matrices import Matrices
from octile.nn._weights.stored import SCALES
from octile.nn._weights.weight import Fp8Weight

State = dict[str, Tensor]


class Entries(NamedTuple):
    tensors: State
    unusual: list[str]
    """The stacks of experts that are not stored in a way of their family's."""
    shared: list[str]
    """The FP8 weights that are left out, since they are tied to others."""


@contextlib.contextmanager
def replaced(model: Any, **attributes: object) -> Iterator[None]:
    own = vars(model)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def file_entries(model: Any, state: State, original_format: bool) -> Entries:
    weights = {}
    for prefix, layer, name in fp8_weights(model):
        if (weight := _take_weight(layer, state, prefix, name)) is not None:
            weights[prefix + name] = prefix, layer, name, weight
            state[prefix + name] = weight.e4m3
    ignored = model._keys_to_ignore_on_save or ()
    state = {key: gathered(value.detach()) for key, value in state.items() if key not in ignored}
    state = remove_tied_weights_from_state_dict(state, model)
    state |= {key: load_offloaded_parameter(model, key) for key in state if state[key].is_meta}

    conversions = _conversions(model, original_format)
    result = Entries({}, [], [key for key in weights if key not in state])
    # Scales go through the same conversions as their data, under the same keys.
    scales = {key: state.pop(key + SCALES) for key in list(state) if key + SCALES in state}
    for key in (key for key in weights if key not in result.shared):
        prefix, layer, name, weight = weights[key]
        pairs = {key: stored.stored_form(weight.format, state.pop(key), weight.scales)}
        if isinstance(layer, Experts):
            if weight.format.is_arranged and stacks_experts(_converter_of(key, conversions)):
                pairs = {key: (weight.e4m3.cpu(), weight.scales)}  # splitting it makes a copy
            else:
                result.unusual.append(key)
                if layer._stored_apart:
                    pairs = Matrices(prefix, name, weight.cpu(), weight.format).pairs()
        for own_key, (data, multipliers) in pairs.items():
            state[own_key], scales[own_key] = (
                data,
                stored.narrowed(multipliers, layer._scales_dtype),
            )

    # Where a conversion is left out, weights keep the model's own names, which load as well.
    applied = {_converter_of(key, conversions) for key in scales}
    kept = [c for c in conversions if c not in applied or _is_wanted(model, c, state, scales)]
    with replaced(model, _weight_conversions=kept):
        result.tensors.update(revert_weight_conversion(model, state))
        for key, value in revert_weight_conversion(model, scales).items():
            # Some versions drop axes of size 1 when they split a stack.
            shape = result.tensors[key].shape
            is_squeezed = value.ndim < len(shape)
            value = value.reshape(Format().scales_shape(shape)) if is_squeezed else value
            result.tensors[key + SCALES] = value.clone()
    return result


def _take_weight(layer: Layer, state: State, prefix: str, name: str) -> Fp8Weight | None:
    """Removes a weight from `state`, and returns it whole and in FP8."""
    found = layer._read("save_pretrained", state, prefix, name)
    for key in layer._keys(prefix, name):
        state.pop(key, None)
    if found is None:
        return None
    hook = offloading_hook(layer)
    weight = hook.weights_map[name].cpu() if hook and found.weight.is_meta else found.weight
    return layer._whole_fp8(name, weight)


def _conversions(model: Any, original_format: bool) -> list[Any]:
    """Those that loaded the model, or else its family's."""
    family = get_model_conversion_mapping(model, add_legacy=False)
    family = [each for each in family if not isinstance(each, PrefixChange)]
    if not original_format:
        return [each for each in family if stacks_experts(each)]
    used = getattr(model, "_weight_conversions", None)
    if used is None or any(SCALES in "".join(each.source_patterns) for each in used):
        return family  # transformers' own FP8 quantizer has rewritten them
    return [each for each in used if not isinstance(each, StackMatrices)]


def _converter_of(key: str, conversions: list[Any]) -> Any:
    converters = (each for each in reversed(conversions) if isinstance(each, WeightConverter))
    return next((c for c in converters if c.reverse_transform().rename_source_key(key)[1]), None)


def _is_wanted(model: Any, converter: Any, state: State, scales: State) -> bool:
    """transformers may split a weight without its scales, so only a checkpoint's own are joined."""
    if stacks_experts(converter):
        return True
    # Such a transpose goes by a parameter's shape, which scales never have.
    if not source_of(model) or any(getattr(op, "check_dims", False) for op in converter.operations):
        return False
    matches = converter.reverse_transform().rename_source_key
    keys = [key for key, value in state.items() if value.ndim > 1 and matches(key)[1]]
    return set(keys) <= scales.keys() and keeps_blocks(converter, [state[k].shape for k in keys])
