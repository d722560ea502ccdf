"""The scope inside which a master weight's FP8 forms are kept from one call to the next."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import optimizer
from torch.utils.weak import WeakIdKeyDictionary

import octile
from octile._runtime.visibility import is_compiling, is_plain
from octile.nn._training.operands import Operands, products
from octile.nn._training.writes import WriteWatch
from octile.nn._weights.distributed import local
from octile.nn._weights.format import WEIGHT_BLOCK, Format

SHARD_OF = "_octile_shard_of"
"""The attribute in which a shard, made anew for each call, names its parameter."""


class _Kept(NamedTuple):
    operands: list[Operands]
    format: Format
    stream: torch.cuda.Stream | None
    state: tuple[object, ...]
    checksums: Tensor


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _checksums(values: Tensor) -> Tensor:
    """As bits, so that a NaN equals itself."""
    return values.sum(-1, dtype=torch.float32).view(torch.int32)


class _Scope:
    """One for the process, since checkpointing runs layers on autograd's threads."""

    def __init__(self) -> None:
        self.depth = 0
        self._lock = threading.RLock()
        self._kept: Any = WeakIdKeyDictionary()
        self._writes = WriteWatch()
        self._hooks: list[Any] = []

    def enter(self) -> None:
        with self._lock:
            self.depth += 1
            if self.depth == 1:
                # Fused optimizers write without a trace. A closure may run layers inside a step.
                self._hooks = [
                    optimizer.register_optimizer_step_pre_hook(lambda *_: self._on_step(True)),
                    optimizer.register_optimizer_step_post_hook(lambda *_: self._on_step(False)),
                ]

    def leave(self, is_checked: bool) -> None:
        with self._lock:
            self.depth -= 1
            if self.depth == 0:
                for hook in self._hooks:
                    hook.remove()
                self._release(is_checked)

    def _on_step(self, is_before: bool) -> None:
        if not is_compiling():
            self._release(is_checked=is_before)

    def forget(self, weight: Tensor | None) -> None:
        if self.depth and weight is not None:
            with self._lock:
                self._kept.pop(weight, None)

    def operands(self, weight: Tensor, format: Format) -> list[Operands] | None:
        """For each of the weight's products, or None if this call must quantize for itself."""
        weight = getattr(weight, SHARD_OF, weight)
        # A trace or a graph would go on using the operands after the scope has ended.
        if not isinstance(weight, Parameter) or not is_plain([local(weight)], True):
            return None
        if is_capturing() or weight.is_inference() or torch.is_inference_mode_enabled():
            return None
        values = local(weight).detach()
        stream = torch.cuda.current_stream(values.device) if values.is_cuda else None
        with self._lock:
            kept: _Kept | None = self._kept.get(weight)
            if kept and kept[1:4] == (format, stream, self._state(weight)):
                return kept.operands
            return self._keep(weight, values, format, stream)

    def _state(self, weight: Tensor) -> tuple[object, ...]:
        """What the host can tell of a weight's values."""
        values = local(weight)
        layout = values.storage_offset(), values.shape, values.stride(), values.dtype
        return self._writes.period(values), weight._version, layout

    def _keep(
        self, weight: Tensor, values: Tensor, format: Format, stream: torch.cuda.Stream | None
    ) -> list[Operands]:
        period = self._writes.period(values)  # which other weights in the same buffer may share
        operands: list[Operands] = [
            octile.quantize_with_transpose(part, WEIGHT_BLOCK, power_of_two=format.power_of_two)
            for part in products(format.arrange(values), format)
        ]
        checksums = _checksums(values)
        if self._writes.watch(values, period):
            self._kept[weight] = _Kept(operands, format, stream, self._state(weight), checksums)
        return operands

    def _release(self, is_checked: bool) -> None:
        with self._lock:
            try:
                if is_checked and not is_capturing():
                    self._check()
            finally:
                self._kept.clear()
                self._writes.stop()

    def _check(self) -> None:
        """For the writes that the host cannot see. It waits once for each stream."""
        by_stream: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        for weight, kept in list(self._kept.items()):
            if kept.state == self._state(weight):
                by_stream.setdefault(kept.stream, []).append((weight, kept.checksums))
        for stream, pairs in by_stream.items():
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                flags = [(_checksums(local(each).detach()) != sums).any() for each, sums in pairs]
                changed = torch.stack(flags).tolist()
            if any(changed):
                raise RuntimeError(
                    "quantize_weights_once: a weight of shape "
                    f"{list(pairs[changed.index(True)][0].shape)} was written in a way that torch "
                    "does not record, so layers may have used its old values; discard these "
                    "gradients, and change weights outside the scope"
                )


scope = _Scope()


@contextlib.contextmanager
def quantize_weights_once() -> Iterator[None]:
    """Inside this scope, layers keep each master weight's FP8 forms for their next calls.

    It is meant for the micro-batches of one optimizer step, and changes no bit of any result. A
    weight that is written inside it is quantized again. If torch has no record of the write, as
    with a CUDA graph's, leaving the scope raises. That check waits for the device.

    Compiled code, and calls that a CUDA graph captures, quantize on every call as they do outside.
    """
    if is_compiling():
        yield
        return
    scope.enter()
    try:
        yield
    except BaseException:
        scope.leave(is_checked=False)
        raise
    scope.leave(is_checked=True)
