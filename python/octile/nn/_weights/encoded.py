"""Tensors that hold their values in another form, and act like plain ones in every operation.

An operation that reads gets the decoded values. One that writes changes a decoded copy, which is
then encoded again. A view only records its shape and strides, so that writes through it arrive.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

Change = Callable[[Tensor], Tensor]

_NO_MEMORY = (
    "this is the `data` of an FP8 weight, whose values are not in memory; "
    "use weight.dequantize() in its place, or save the layer's state_dict"
)


class Encoded(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def dequantize(self) -> Tensor:
        """The values, as a new plain tensor."""
        raise NotImplementedError

    def _encode(self, values: Tensor) -> None:
        """Takes new values, in place."""
        raise NotImplementedError

    def _with_contents(self, change: Change) -> "Encoded":
        """The same tensor, after `change` has moved or copied each tensor inside it."""
        raise NotImplementedError

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """The names of the tensors inside it, and what else it takes to rebuild it."""
        raise NotImplementedError

    def _view(self, like: Tensor) -> "Encoded":
        alias = self._with_contents(lambda part: part)
        return alias if _geometry(like) == _geometry(self) else View(alias, like)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # Under inference mode, `to`, `reshape` and their kin arrive undivided.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if written := [part for part in written_by(op, args, kwargs) if isinstance(part, Encoded)]:
            return _write(op, args, kwargs, written)
        if args and isinstance(first := args[0], Encoded):
            if op.is_view:
                # A view of a normal tensor shares its version counter, even under inference mode.
                with torch.inference_mode(first.is_inference()):
                    views = op(_stand_in(first), *args[1:], **kwargs)
                    return tree_map_only(Tensor, first._view, views)
            if op is aten._to_copy.default and _only_moves(first, kwargs):
                options = {**kwargs, "dtype": None, "memory_format": None}
                return first._with_contents(lambda part: op(part, **options))
            if op is aten._pin_memory.default:
                return first._with_contents(Tensor.pin_memory)
            if op is aten.is_pinned.default:
                return all(
                    getattr(first, name).is_pinned() for name in first.__tensor_flatten__()[0]
                )
            if op._opname.startswith("new_") or op._opname.endswith("_like"):
                unread = torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape)
                return op(unread, *args[1:], **kwargs)
        args, kwargs = tree_map_only(Encoded, lambda part: part.dequantize(), (args, kwargs))
        return op(*args, **kwargs)

    # torch implements the rest on a tensor's memory, without dispatching.

    @property
    def data(self) -> Tensor:
        data = self.detach()
        if not torch.compiler.is_compiling():  # `plain.data = weight.data` cannot be intercepted
            storage = Tensor.untyped_storage(data)
            torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
        return data

    @data.setter
    def data(self, values: Tensor) -> None:
        self._set_data(values)

    def _set_data(self, values: Tensor) -> None:
        self.detach().copy_(values)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """Code calls this before it hands a tensor's address to a kernel or a collective."""
        return self.dequantize().contiguous(memory_format=memory_format)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self.dequantize().__dlpack__(**options)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.dequantize()!r})"

    __deepcopy__ = None  # type: ignore[assignment]  # so that `copy` goes through `__reduce_ex__`


class View(Encoded):
    """Elements of `source`, picked out by a shape, strides and an offset."""

    source: Encoded

    def __new__(cls, source: Encoded, like: Tensor) -> "View":
        dtype, shape, strides, offset = _geometry(like)
        view: View = Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=source.device
        )
        view.source = source
        return view

    def _within(self, values: Tensor) -> Tensor:
        return values.view(-1).view(self.dtype).as_strided(*_geometry(self)[1:])

    def dequantize(self) -> Tensor:
        return self._within(self.source.dequantize())

    def _encode(self, values: Tensor) -> None:
        whole = self.source.dequantize()
        self._within(whole).copy_(values)
        self.source._encode(whole)

    def _with_contents(self, change: Change) -> "View":
        return View(self.source._with_contents(change), self)

    def _view(self, like: Tensor) -> Encoded:
        return self.source._view(like)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().clone().__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["source"], (self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> "View":
        return View(inner["source"], _meta_tensor(context[0], shape, strides, context[1]))


def written_by(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    if op.namespace == "c10d" and op._opname.endswith("_"):  # their schemas do not say
        yield from tree_leaves(args[0])
    for index, argument in enumerate(op._schema.arguments):
        if argument.is_write:
            yield from tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name))


def _write(op: OpOverload, args: Any, kwargs: Any, targets: list[Encoded]) -> Any:
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(
            f"{op._opname}: an FP8 weight cannot change its shape or its memory; "
            "assign the layer a new Parameter, such as one made from weight.dequantize()"
        )
    if op is aten.copy_.default and args[1].is_floating_point() and args[1].itemsize == 1:
        raise ValueError(
            f"copy_: the source is {args[1].dtype} without its scales, but an FP8 weight's value "
            "is the real weight; give the layer's load_state_dict the data and the scales"
        )
    decoded = {id(target): _decode_for(op, target) for target in targets}

    def plain(part: Encoded) -> Tensor:
        return decoded[id(part)] if id(part) in decoded else part.dequantize()

    plain_args, plain_kwargs = tree_map_only(Encoded, plain, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if op.namespace == "c10d":
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    for target in targets:
        target._encode(decoded[id(target)].to(target.dtype))
        vars(target)["_uniform_range"] = args[1:] if op is aten.uniform_.default else None
    originals = {id(decoded[id(target)]): target for target in targets}
    return tree_map_only(Tensor, lambda part: originals.get(id(part), part), result)


def _decode_for(op: OpOverload, target: Encoded) -> Tensor:
    drawn_from = vars(target).get("_uniform_range")
    if op is not aten.erfinv_.default or drawn_from is None:
        return target.dequantize()
    # `trunc_normal_` takes the erfinv of a uniform draw, whose tails do not survive rounding.
    edge = 1 - torch.finfo(torch.float32).eps
    return torch.empty_like(target, dtype=torch.float32).uniform_(*drawn_from).clamp_(-edge, edge)


def _only_moves(tensor: Tensor, options: dict[str, Any]) -> bool:
    moves = options.get("device") not in (None, tensor.device)
    return moves and options.get("dtype") in (None, tensor.dtype)


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _meta_tensor(dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Tensor:
    extent = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    return torch.empty(extent, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _stand_in(tensor: Tensor) -> Tensor:
    return _meta_tensor(*_geometry(tensor))
