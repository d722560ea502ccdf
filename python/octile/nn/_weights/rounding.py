"""Rounds a weight to FP8, without disturbing what is in FP8 already."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import octile
from octile.nn._weights.format import (
    BLOCK,
    E4M3,
    PLAIN_DTYPES,
    WEIGHT_BLOCK,
    Format,
    as_bytes,
    blocks,
)

_LARGEST = torch.finfo(E4M3).max


class Earlier(NamedTuple):
    """The scales that a weight had, and the type that it was dequantized to."""

    scales: Tensor
    dtype: torch.dtype


def quantize(
    values: Tensor, format: Format, earlier: Earlier | None = None, before: Tensor | None = None
) -> octile.Quantized:
    """Returns data and scales, arranged for the products.

    Args:
        earlier: A block that still has the values that these scales gave it gets its bits back.
        before: The values that `values` are an update of.
    """

    def matrices(weight: Tensor) -> Tensor:
        return format.matrices(format.arrange(weight.detach()))

    wanted = matrices(values if values.dtype in PLAIN_DTYPES else values.float())
    # Products load frozen weights early, so none may start while this runs.
    data, scales = octile.quantize(
        wanted, WEIGHT_BLOCK, power_of_two=format.power_of_two, pdl=False
    )
    # A matrix at a time, since the temporaries are in FP32.
    if before is not None and not values.is_meta:
        for parts in zip(wanted, data, scales, matrices(before), strict=True):
            _keep_small_update(*parts)
    if earlier is not None and not (values.is_meta or earlier.scales.is_meta):
        earlier_scales = format.matrices(earlier.scales.to(values.device))
        for parts in zip(wanted, data, scales, earlier_scales, strict=True):
            _keep_unchanged_blocks(*parts, earlier.dtype)
    return octile.Quantized(format.joined(data, values.ndim), format.joined(scales, values.ndim))


def _for_each_element(per_block: Tensor, matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    return per_block.repeat_interleave(BLOCK, 0)[:rows].repeat_interleave(BLOCK, 1)[:, :columns]


def _any_in_block(flags: Tensor) -> Tensor:
    rows, columns = flags.shape
    padded = functional.pad(flags, (0, -columns % BLOCK, 0, -rows % BLOCK))
    return padded.view(blocks(rows), BLOCK, blocks(columns), BLOCK).any(3).any(1)


def _saturated(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST, _LARGEST).to(E4M3)


def _keep_unchanged_blocks(
    values: Tensor, data: Tensor, scales: Tensor, earlier: Tensor, dtype: torch.dtype
) -> None:
    multipliers = _for_each_element(earlier, values)
    earlier_data = _saturated(values / multipliers)
    changed = (earlier_data.float() * multipliers).to(dtype) != values.to(dtype)
    kept = ~_any_in_block(changed) & (earlier > 0)
    bits = as_bytes(data)
    bits.copy_(as_bytes(earlier_data).where(_for_each_element(kept, values), bits))
    scales.copy_(earlier.where(kept, scales))


def _keep_small_update(values: Tensor, data: Tensor, scales: Tensor, before: Tensor) -> None:
    """Rounds at random where rounding to nearest would undo an update, such as a merged adapter.

    A weight that was in FP8 lies on e4m3's grid, and a change of under half a step rounds back.
    """
    multipliers = _for_each_element(scales, values)
    scaled, update = values / multipliers, values.float() - before
    surviving = ((data.float() * multipliers - before) * update).sum() / update.square().sum()
    # e4m3 has three bits of fraction, and is evenly spaced below 2^-6.
    step = scaled.abs().clamp(min=2**-6).log2().floor().exp2() / 8
    # Weights that never were in FP8 lie anywhere between two steps, so nearest is best for them.
    spread = ((scaled - data.float()) / step).square().sum() / values.count_nonzero()
    if surviving < 0.9 and abs(spread - 1 / 12) > 0.01:
        # Seeded by the data, so that replicas agree and successive updates do not.
        generator = torch.Generator(values.device).manual_seed(int(as_bytes(data).sum()))
        noise = torch.rand(values.shape, generator=generator, device=values.device)
        data.copy_(_saturated((scaled / step + noise).floor() * step))
