"""The FP8 entries of a state dict, which refuse writes that would corrupt their layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from octile.nn._weights.encoded import aten, written_by
from octile.nn._weights.format import E4M3, as_bytes

_Action = Callable[[], object]


class StateEntry(Tensor):
    """e4m3 data or their scales, in real memory, so that any serializer takes them.

    Loaders such as `torch.distributed.checkpoint` write into a state dict. Where an entry had to be
    a copy, `write_back` passes their writes on to the layer, and `refresh` fetches the layer's.
    """

    _plain: Tensor
    write_back: _Action | None
    refresh: _Action | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, plain: Tensor, write_back: _Action | None = None, refresh: _Action | None = None
    ) -> "StateEntry":
        entry = Tensor._make_subclass(cls, plain)
        entry._plain, entry.write_back, entry.refresh = plain, write_back, refresh
        return entry

    @property
    def plain(self) -> Tensor:
        if self.refresh is not None:
            self.refresh()
        return self._plain

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        written = [part for part in written_by(op, args, kwargs) if isinstance(part, StateEntry)]
        if written and written[0].itemsize == 1 and not _copies_bits(op, args):
            raise _refusal(op, written[0], "pass new weights to load_state_dict")
        if op is aten.copy_.default and args[1].dtype == E4M3 and args[0].itemsize > 1:
            raise _refusal(op, args[1], "call octile.convert on the model that loads it")
        plain_args, kwargs = tree_map_only(StateEntry, lambda entry: entry.plain, (args, kwargs))
        if op.is_view and (entry := args[0]) is not None:
            with torch.inference_mode(entry.is_inference()):
                return tree_map_only(Tensor, entry._view, op(*plain_args, **kwargs))
        # DTensor pads and gathers a sharded entry, and gloo takes bytes but not e4m3.
        if op is aten.constant_pad_nd.default:
            return StateEntry(op(*plain_args, **kwargs))
        if op._opname == "all_gather_into_tensor":
            return op(as_bytes(plain_args[0]), *plain_args[1:]).view(args[0].dtype)
        try:
            result = op(*plain_args, **kwargs)
        except NotImplementedError as error:  # torch has no arithmetic in e4m3
            raise NotImplementedError(
                f"{error}; for the real weights, use named_parameters() and not state_dict()"
            ) from error
        for entry in written:
            if entry.write_back is not None:
                entry.write_back()
        return args[0] if written and isinstance(result, Tensor) else result

    def _view(self, view: Tensor) -> Tensor:
        return StateEntry(view, self.write_back, self.refresh) if view.dtype == self.dtype else view

    # safetensors and accelerate take entries with one storage for tied, and refuse or drop them.
    # So each expert's matrix reports only its own part of the stack's memory.

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._alone().untyped_storage()

    def storage_offset(self) -> int | torch.SymInt:
        return self._alone().storage_offset()

    def _alone(self) -> Tensor:
        plain, storage = self.plain, self.plain.untyped_storage()
        if plain.is_meta or not plain.is_contiguous() or plain.nbytes in (0, storage.nbytes()):
            return plain
        start = plain.storage_offset() * plain.itemsize
        return plain.new_empty(0).set_(storage[start : start + plain.nbytes]).view(plain.shape)

    def tolist(self) -> Any:
        return self.plain.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain.numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._alone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain)


def _refusal(op: OpOverload, entry: Tensor, way_out: str) -> RuntimeError:
    return RuntimeError(
        f"{op._opname}: this entry of a state_dict is {entry.dtype}, and means nothing without "
        f"the rest of its weight; {way_out}"
    )


def _copies_bits(op: OpOverload, args: tuple[Any, ...]) -> bool:
    if op is aten.copy_.default:
        return bool(args[0].dtype == args[1].dtype)
    return op.namespace == "c10d"
