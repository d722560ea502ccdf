"""How a layer holds, moves, saves and loads its weights: as master copies, or in FP8 alone."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from octile.nn._multiply import multiply, projections
from octile.nn._offload import serve_offloaded
from octile.nn._training.projection import Projection
from octile.nn._training.recipe import Recipe, check_recipe
from octile.nn._training.scope import scope
from octile.nn._training.transposes import forget_transposes
from octile.nn._weights import stored
from octile.nn._weights.checkpoint_guard import guard_checkpoint_reads
from octile.nn._weights.distributed import (
    gathered,
    is_dtensor,
    is_fp8,
    local,
    own_part,
    placed_like,
    quantize_whole,
    sharded_like,
)
from octile.nn._weights.format import PLAIN_DTYPES, Format
from octile.nn._weights.rounding import Earlier
from octile.nn._weights.stored import SCALES, Stored
from octile.nn._weights.weight import Fp8Weight

_LOAD = "load_state_dict"

on_freeze: list[Callable[[], object]] = []
"""What is called whenever a layer gives up a master weight."""


def master_dtype(call: str, dtype: torch.dtype | None) -> torch.dtype:
    dtype = dtype or torch.get_default_dtype()
    if dtype not in PLAIN_DTYPES:
        raise ValueError(
            f"{call}: dtype is {dtype}; it must be bfloat16, float16 or float32 "
            "(for FP8 weights alone, pass trainable=False)"
        )
    return dtype


def scales_of(name: str) -> Any:
    """The attribute `<name>_scale_inv`: an FP8 weight's scales, or None."""

    def get(layer: "Layer") -> Any:
        weight = layer._held(name) if name in layer._formats else None
        if weight is None or not is_fp8(weight):
            return None
        # accelerate leaves an offloaded weight on the meta device, and expects its buffers not to.
        return layer._buffers[name + SCALES] if weight.is_meta else local(weight).scales

    return property(get)


class Layer(torch.nn.Module):
    """A module some of whose parameters are weights of FP8 products."""

    _formats: dict[str, Format]
    """Those parameters, by name."""
    _earlier: dict[str, Earlier]
    """Of master weights that came from FP8: what gives them their bits back."""
    _scales_dtype = torch.float32
    """How the scales were stored. In memory they are FP32, so that loading never moves them."""
    _recipe: Recipe | None = None
    """Without the rule for scales, which is in `_formats`. None stands for the default."""

    @property
    def trainable(self) -> bool:
        """Whether the layer has master weights. Otherwise it holds FP8 weights only."""
        return not any(is_fp8(self._held(name)) for name in self._formats)

    @property
    def recipe(self) -> Recipe:
        """The recipe that the layer follows. `convert` changes it."""
        rule = any(format.power_of_two for format in self._formats.values())
        return (self._recipe or Recipe())._replace(power_of_two=rule)

    def _follow(self, call: str, recipe: Recipe | None) -> None:
        """FP8 weights keep their bits."""
        if recipe is None:
            return
        check_recipe(call, recipe)
        rule, rest = recipe.power_of_two, recipe._replace(power_of_two=None)
        self._recipe = None if rest == Recipe() else rest
        if rule is None:
            return
        self._formats = {n: f._replace(power_of_two=rule) for n, f in self._formats.items()}
        for weight in filter(is_fp8, map(self._held, self._formats)):
            local(weight).format = local(weight).format._replace(power_of_two=rule)

    def _take_over(self, formats: dict[str, Format]) -> None:
        """Completes a module that has the parameters."""
        self._formats, self._earlier = formats, {}

    def _held(self, name: str) -> Any:
        """The parameter itself, also where `getattr` gives a function of it."""
        parametrizations: Any = self._modules.get("parametrizations") or ()
        if name in parametrizations and parametrizations[name].is_tensor:
            return parametrizations[name].original
        return getattr(self, name)

    def _multiply(
        self,
        name: str,
        weight: Tensor,
        rows: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """`weight` is the attribute `name`, which a parametrization may have computed."""
        format, recipe = self._formats[name], self._recipe
        if not self._is_adapted(name, weight):
            return multiply(rows, weight, format, bias, offsets, dtype, recipe, weight)
        # An adapter's change is mostly under half a step of e4m3, so it gets scales of its own.
        delta = weight - (held := self._held(name))
        change = multiply(rows, delta, format, None, offsets, dtype, recipe, delta)
        return multiply(rows, held, format, bias, offsets, dtype, recipe, held) + change

    def _projection(self, name: str, weight: Tensor, bias: Tensor | None) -> Projection | None:
        """For a fused function, unless `_multiply` would take two products."""
        if self._is_adapted(name, weight):
            return None
        first, *others = projections(weight, self._formats[name], bias, self._recipe, weight)
        return None if others else first

    def _is_adapted(self, name: str, weight: Tensor) -> bool:
        """Whether a parametrization has computed `weight` from FP8, or by adding an adapter."""
        if name in self._parameters or (held := self._held(name)) is weight:
            return False
        steps = getattr(self._modules.get("parametrizations"), name, ())
        return is_fp8(held) or any(type(step).__module__.startswith("peft.") for step in steps)

    # Between master weights and FP8

    def _whole_fp8(self, name: str, weight: Tensor, earlier: Earlier | None = None) -> Fp8Weight:
        """Any form of a weight, in this layer's format."""
        format = self._formats[name]
        if is_fp8(weight) and format.has_blocks_of(local(weight).format):
            whole = gathered(weight)
        else:
            whole = quantize_whole(weight, format, earlier)
        return Fp8Weight(whole.e4m3, whole.scales, format, self._held(name).dtype)

    def _as_fp8(self, name: str, weight: Tensor, earlier: Earlier | None = None) -> Tensor:
        """The same, sharded like the layer's own."""
        own: Tensor = sharded_like(self._held(name), self._whole_fp8(name, weight, earlier))
        return own

    def _as_master(self, name: str, weight: Tensor) -> Tensor:
        if not is_fp8(weight):
            return weight
        held, whole = self._held(name), gathered(weight)
        if self._formats[name].has_blocks_of(whole.format):
            self._earlier[name] = Earlier(whole.scales.clone(), held.dtype)
        values = whole.format.dequantize(whole.e4m3, whole.scales, held.dtype)
        return placed_like(held, own_part(held, values).clone() if is_dtensor(held) else values)

    def _freeze(self, name: str) -> None:
        master = self._held(name)
        if not is_fp8(master):
            weight = self._as_fp8(name, master, self._earlier.pop(name, None))
            setattr(self, name, Parameter(weight, requires_grad=False))
            for callback in on_freeze:
                callback()

    def _thaw(self, name: str, requires_grad: bool = True) -> None:
        if is_fp8(weight := self._held(name)):
            # `register_parameter` would quantize a shard that came without a gradient.
            setattr(self, name, Parameter(self._as_master(name, weight)))
            self._held(name).requires_grad_(requires_grad)

    # Where other code replaces a weight

    def register_parameter(self, name: str, param: Any) -> None:
        if param is not None and name in vars(self).get("_formats", ()):
            format, old = self._formats[name], self._parameters.get(name)
            scope.forget(old)  # or FSDP's resharding would leave the whole weight behind, in FP8
            forget_transposes(old)
            if is_fp8(param) and not format.has_blocks_of(local(param).format):
                param = Parameter(self._as_fp8(name, param), requires_grad=False)
            elif is_fp8(old) and is_dtensor(param) and not (is_fp8(param) or param.requires_grad):
                # FSDP and tensor parallelism have sharded the values, and keep hold of `param`.
                whole = quantize_whole(param, format, Earlier(local(old).scales, param.dtype))
                param._local_tensor = local(sharded_like(param, whole))
            # torch.distributed.checkpoint handles only the keys that name a parameter or a buffer.
            # This one is empty, or DDP would broadcast the scales apart from their data.
            empty = local(param).scales.new_empty(0) if is_fp8(param) else None
            self._buffers[name + SCALES] = empty
        super().register_parameter(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith(SCALES) and name.removesuffix(SCALES) in vars(self).get("_formats", ()):
            raise AttributeError(
                f"{type(self).__name__}: {name} belongs to its weight, and cannot be replaced; "
                "copy into it, or use load_state_dict"
            )
        super().__setattr__(name, value)
        if name == "_hf_hook":
            self._serve_offloaded()

    def _serve_offloaded(self, read: Callable[..., Stored | None] | None = None) -> None:
        def fetch(tensors: Mapping[str, Tensor], name: str, device: Any) -> Tensor:
            found = (read or self._read)("offload", tensors, "", name)
            if found is None:
                raise KeyError(name)
            return self._in_own_form(name, found.weight.to(device))

        serve_offloaded(self, self._formats.keys(), fetch)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to()`, `.half()` and their kin move FP8 weights, and change only their nominal type."""
        frozen: dict[str, Any] = {
            name: weight for name, weight in self._parameters.items() if is_fp8(weight)
        }
        self._parameters.update(dict.fromkeys(frozen))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(frozen)
        for name, weight in frozen.items():
            if (moved := local(weight)._applied(fn)) is not None:
                new = Parameter(placed_like(weight, moved), weight.requires_grad)
                try:
                    torch.utils.swap_tensors(weight, new)  # so that shared weights stay shared
                except RuntimeError:  # a compiled graph or a view still refers to it
                    self._parameters[name] = new
        return self

    # State dicts

    def _entries(self, prefix: str, name: str, weight: Tensor) -> dict[str, Tensor]:
        return stored.whole_entries(prefix + name, weight, self._scales_dtype)

    def _keys(self, prefix: str, name: str) -> list[str]:
        """Every key that `_read` may look at."""
        return [prefix + name, prefix + name + SCALES]

    def _read(
        self, call: str, tensors: Mapping[str, Tensor], prefix: str, name: str
    ) -> Stored | None:
        """Checks and returns a weight, in whichever form `tensors` has it."""
        key, held = prefix + name, self._held(name)
        weight, scales = tensors.get(key), tensors.get(key + SCALES)
        if scales is not None and scales.shape == (0,):
            scales = None  # the empty buffer, which torch's set_model_state_dict adds
        if weight is None:
            if scales is not None:
                raise ValueError(
                    f"{call}: {key}{SCALES} comes without {key}; load the two together"
                )
            return None
        stored.check_shape(call, key, weight, held.shape)
        if is_fp8(weight):
            return Stored(weight, self._scales_dtype)
        stored.check_types(call, key, weight, scales)
        if scales is None:
            return Stored(weight)
        return stored.from_whole(call, key, weight, scales, self._formats[name], held.dtype)

    def _in_own_form(self, name: str, weight: Tensor) -> Tensor:
        is_frozen = is_fp8(self._held(name))
        return self._as_fp8(name, weight) if is_frozen else self._as_master(name, weight)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        guard_checkpoint_reads()  # a distributed checkpoint is loaded into a state dict
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._formats:
            destination.pop(prefix + name + SCALES, None)
            if is_fp8(self._parameters.get(name)) and not keep_vars:
                del destination[prefix + name]
                destination.update(self._entries(prefix, name, self._held(name)))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """`state_dict` is torch's own copy, and may be edited."""
        names = [name for name in self._formats if name in self._parameters]
        for name, found in {n: self._read(_LOAD, state_dict, prefix, n) for n in names}.items():
            for key in self._keys(prefix, name):
                state_dict.pop(key, None)
            if found is not None:
                self._scales_dtype = found.scales_dtype
                state_dict[prefix + name] = self._in_own_form(name, found.weight)
        # The empty buffers are not part of any state.
        declared = {name + SCALES: self._buffers.pop(name + SCALES, None) for name in self._formats}
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._buffers.update(declared | self._buffers)
