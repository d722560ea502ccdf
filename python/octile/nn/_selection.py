"""Which of a model's modules `convert` takes, and what it says of the weights that it leaves."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch.nn import Module

from octile.nn._adopt import formats_of, obstacle
from octile.nn._layer import Layer
from octile.nn._peft import trains_a_copy

Filter = Callable[[str, Module], bool]

_HEAD_NAMES = ("lm_head", "head", "classifier", "score")
_ROUTER_NAMES = ("gate", "gating", "shared_expert_gate")
# Weights that no layer can take are reported from this share of the model's matrices up.
_NOTABLE_SHARE = 0.05


def choose(
    model: Module, filter: Filter | None, include_head: bool
) -> tuple[dict[str, Module], list[str]]:
    """Returns the modules to convert, by name, and a sentence for each kind that must be left."""
    spared = _spared(model, include_head)
    chosen, unusual = {}, defaultdict(list)
    unknown: dict[str, dict[str, int]] = defaultdict(dict)
    for name, module in model.named_modules():
        if module in spared or trains_a_copy(module):  # that wrapper passes for what it holds
            continue
        if formats_of(module) is None:
            if size := _matrix_elements(module):
                unknown[type(module).__name__][name] = size
            continue
        try:
            if filter is not None and not filter(name, module):
                continue
            reason = obstacle(module)
        except AttributeError as error:
            # A filter may be written for linear layers alone, and ask for `in_features`, say.
            if error.obj is not module or isinstance(module, torch.nn.Linear):
                raise
            reason = f"filter asked for its {error.name}, which it does not have"
        if reason is None:
            chosen[name] = module
        else:
            unusual[reason].append(name)

    total = sum(_matrix_elements(part) for part in model.modules() if part not in spared)
    for kind, sizes in unknown.items():
        if sum(sizes.values()) >= _NOTABLE_SHARE * total:
            reason = (
                f"its class, {kind}, is not torch.nn.Linear itself, Conv1D, or experts with "
                "transformers' common interface"
            )
            unusual[reason] = list(sizes)
    return chosen, [_sentence(names, reason) for reason, names in unusual.items()]


def has_adapters(model: Module) -> bool:
    return next(_adapters(model), None) is not None


def _spared(model: Module, include_head: bool) -> set[Module]:
    """What is left on purpose, and so without a warning."""
    adapters = set(_adapters(model))
    sensitive = {*_routers(model), *_kept_in_fp32(model)}
    heads = () if include_head else _heads(model, adapters)
    return {
        *adapters,
        *(part for part in sensitive if not isinstance(part, Layer)),
        # A head that is in FP8, or was, goes with the other layers.
        *(h for h in heads if not isinstance(h, Layer) or (h.trainable and not h._earlier)),
    }


def _sentence(names: list[str], reason: str) -> str:
    others = f", and so are {len(names) - 1} more like it" if len(names) > 1 else ""
    return f"{names[0]!r} is left alone, since {reason}{others}"


def _matrix_elements(module: Module) -> int:
    if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
        return 0
    weights = (p for p in module.parameters(recurse=False) if not torch.nn.parameter.is_lazy(p))
    return sum(weight.numel() for weight in weights if sum(n > 1 for n in weight.shape) > 1)


def _adapters(model: Module) -> Iterator[Module]:
    """What PEFT has added, to be trained, and the originals of the modules that it has copied."""
    for parent in model.modules():
        names = ("prompt_encoder", *getattr(parent, "adapter_layer_names", ()))
        names += ("original_module",) if trains_a_copy(parent) else ()
        for name, child in parent.named_children():
            if name in names or name in getattr(parent, "other_param_names", ()):
                yield from child.modules()


def _routers(model: Module) -> Iterator[Module]:
    """A small error in a router's scores sends a token to another expert."""
    for parent in model.modules():
        has_experts = any("experts" in name for name, _ in parent.named_children())
        for name, child in parent.named_children():
            is_named = "router" in name or type(child).__name__.endswith(("Router", "Gating"))
            is_model = hasattr(child, "get_output_embeddings")
            if (is_named and not is_model) or (has_experts and name in _ROUTER_NAMES):
                yield from child.modules()


def _kept_in_fp32(model: Module) -> Iterator[Module]:
    for part in model.modules():
        lists = (vars(part).get(f"_keep_in_fp32_modules{end}") for end in ("", "_strict"))
        if patterns := [pattern.replace("*", ".*") for each in lists for pattern in each or ()]:
            matches = re.compile(rf"({'|'.join(patterns)})(\.|$)").search
            yield from (
                module for name, module in part.named_modules() if matches(f"{name}.weight")
            )


def _heads(model: Module, adapters: set[Module]) -> Iterator[Module]:
    embeddings = {part.weight for part in model.modules() if isinstance(part, torch.nn.Embedding)}
    outermost = [model]
    while len(children := list(outermost[-1].children())) == 1:  # as in DistributedDataParallel
        outermost += children
    for part in model.modules():
        if part._parameters.get("weight") in embeddings:
            yield part
        if isinstance(head := getattr(part, "get_output_embeddings", lambda: None)(), Module):
            yield from head.modules()
        # A task's model is a base model, and what turns its output into the task's.
        is_task = getattr(part, "base_model", part) is not part and hasattr(part, "config")
        for name, child in part.named_children():
            if name in _HEAD_NAMES:
                layers = [each for each in child.modules() if formats_of(each)]
                yield from [each for each in layers if each not in adapters][-1:]
            elif formats_of(child) and (is_task or (name == "output" and part in outermost)):
                yield child
