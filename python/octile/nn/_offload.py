"""Feeds a layer whose weights accelerate keeps on the CPU or on disk between calls.

Its hook fetches each parameter by name, and would take stored e4m3 data for the weight's values.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from octile.nn._weights.stored import SCALES

Fetch = Callable[[Mapping[str, Tensor], str, Any], Tensor]


class _Weights(Mapping[str, Tensor]):
    def __init__(self, hook: Any, names: Collection[str], fetch: Fetch) -> None:
        self.stored: Mapping[str, Tensor] = getattr(hook.weights_map, "stored", hook.weights_map)
        self._device = hook.execution_device
        self._names, self._fetch = frozenset(names), fetch

    def __getitem__(self, key: str) -> Any:
        if (name := key.removesuffix(SCALES)) not in self._names:
            return self.stored[key]
        weight: Any = self._fetch(self.stored, name, self._device)
        return weight if key == name else weight.scales

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def offloading_hook(layer: Module) -> Any:
    outer = getattr(layer, "_hf_hook", None)
    hooks = getattr(outer, "hooks", [outer])
    return next((hook for hook in hooks if getattr(hook, "offload", False)), None)


def serve_offloaded(layer: Module, names: Collection[str], fetch: Fetch) -> None:
    if (hook := offloading_hook(layer)) is not None:
        hook.weights_map = _Weights(hook, names, fetch)
        # Removing the hook restores these, and scales that were parameters no longer are.
        known = layer._parameters.keys() | layer._buffers.keys()
        devices = hook.original_devices.items()
        hook.original_devices = {k: v for k, v in devices if k in known and not k.endswith(SCALES)}
