"""A weight as checkpoints store it: in a plain type, or as e4m3 with `<name>_scale_inv`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octile.nn._weights.distributed import gathered, local, placed_like
from octile.nn._weights.entry import StateEntry
from octile.nn._weights.format import BLOCK, E4M3, E8M0, PLAIN_DTYPES, Format, as_bytes
from octile.nn._weights.weight import Fp8Weight

SCALES = "_scale_inv"


class Stored(NamedTuple):
    """A weight that has been read."""

    weight: Tensor
    """Plain values, or an `Fp8Weight`."""
    scales_dtype: torch.dtype = torch.float32


def widened(scales: Tensor) -> Tensor:
    """Checkpoints hold scales as FP32, BF16, e8m0, or e8m0's bytes. No value changes here."""
    return (scales.view(E8M0) if scales.dtype == torch.uint8 else scales).float()


def narrowed(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `widened`, unless that would change a value."""
    narrow = scales.to(E8M0).view(dtype) if dtype == torch.uint8 else scales.to(dtype)
    return narrow if scales.is_meta or torch.equal(widened(narrow), scales) else scales


def unguarded(tensor: Tensor) -> Tensor:
    return tensor.plain if isinstance(tensor, StateEntry) else tensor


def stored_form(format: Format, e4m3: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Data and scales in the model's order. The scales of halves get an axis that says so."""
    if format.halves:
        return format.restore(e4m3), scales.unflatten(1, (2, -1))
    return format.restore(e4m3), scales.mT if format.transposed else scales


def scales_entry(scales: Tensor, dtype: torch.dtype, apart: bool = False) -> Tensor:
    """The scales of data that were copied must be `apart` too, or only they would stay current."""
    entry = (narrowed(scales, E8M0) if dtype.itemsize == 1 else scales).contiguous()
    entry = entry.clone() if apart else entry
    if entry is scales:
        return scales
    refresh = None if apart or scales.is_meta else _following(entry, scales)
    return StateEntry(entry, lambda: scales.copy_(entry.float()), refresh)


def _following(copy: Tensor, scales: Tensor) -> Callable[[], None]:
    """The data's entry is the layer's own memory, so a copy of its scales must change with it."""
    seen = None if scales.is_inference() else scales._version

    def refresh() -> None:
        nonlocal seen
        if seen is not None and seen == scales._version:
            return
        current = narrowed(scales, copy.dtype)
        if current.dtype != copy.dtype:
            raise RuntimeError(
                "this state_dict is out of date: its layer has since loaded scales that are not "
                f"{copy.dtype}; call state_dict() again"
            )
        with torch.inference_mode(copy.is_inference()):
            copy.copy_(current)
        seen = None if seen is None else scales._version

    return refresh


def whole_entries(key: str, weight: Tensor, scales_dtype: torch.dtype) -> dict[str, Tensor]:
    """The state dict's entries for an FP8 weight: contiguous, as safetensors wants them."""
    held = local(weight)
    data, scales = stored_form(held.format, held.e4m3, held.scales)
    entry = StateEntry(copy := data.contiguous())
    if not held.format.is_arranged:
        entry.write_back = lambda: held.e4m3.copy_(held.format.arrange(copy))
    multipliers = scales_entry(scales, scales_dtype, apart=copy is not data)
    return {key: placed_like(weight, entry), key + SCALES: multipliers}


def check_types(call: str, key: str, weight: Tensor, scales: Tensor | None) -> None:
    problem = f"{call}: {key} has dtype {weight.dtype}"
    scales_name = key.rpartition(".")[2] + SCALES
    if weight.dtype == E4M3 and scales is None:
        raise ValueError(f"{problem} but no {scales_name} comes with it; load the two together")
    if weight.dtype != E4M3 and (scales is not None or weight.dtype not in PLAIN_DTYPES):
        raise ValueError(
            f"{problem}; it must be float8_e4m3fn with {scales_name}, "
            "or bfloat16, float16 or float32 without"
        )


def check_shape(call: str, key: str, weight: Tensor, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        raise ValueError(f"{call}: {key} has shape {list(weight.shape)}; it must be {list(shape)}")


def check_scales(call: str, key: str, data: Tensor, scales: Tensor, format: Format) -> None:
    expected = format.scales_shape(data.shape)
    if scales.shape != expected:
        raise ValueError(
            f"{call}: {key} has dtype {data.dtype} and scales of shape {list(scales.shape)}; "
            f"they must be {list(expected)}, one for each 128x128 block"
        )


def from_arranged(
    call: str, key: str, data: Tensor, scales: Tensor, format: Format, dtype: torch.dtype
) -> Stored:
    """Takes data and scales that are already in the products' order."""
    check_scales(call, key, data, scales, format)
    e4m3 = unguarded(data).detach().contiguous()
    multipliers = widened(unguarded(scales).detach()).to(e4m3.device).contiguous()
    return Stored(Fp8Weight(e4m3, multipliers, format, dtype), scales.dtype)


def from_whole(
    call: str, key: str, data: Tensor, scales: Tensor, format: Format, dtype: torch.dtype
) -> Stored:
    """Takes data in the model's order, with scales as `stored_form` gives them or in 3-D."""
    data, scales = gathered(data), gathered(scales)
    if format.halves and scales.ndim == 4:
        scales = scales.flatten(1, 2)
    elif format.halves and (not format.is_arranged or _could_be_whole(data, scales)):
        raise ValueError(
            f"{call}: {key} has scales of shape {list(scales.shape)}, whose blocks may span gate "
            "and up; store each expert's gate_proj, up_proj and down_proj apart"
        )
    elif format.transposed:
        scales = scales.mT
    return from_arranged(call, key, format.arrange(data), scales, format, dtype)


def _could_be_whole(data: Tensor, scales: Tensor) -> bool:
    return bool(data.shape[1] % (2 * BLOCK)) and scales.shape == Format().scales_shape(data.shape)


def stack(parts: list[Tensor]) -> Tensor:
    if parts[0].itemsize > 1:
        return torch.stack(parts)
    return torch.stack([as_bytes(part) for part in parts]).view(parts[0].dtype)
