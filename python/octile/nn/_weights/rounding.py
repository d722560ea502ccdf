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
        before: The values that those scales gave, if `values` are an update of them.
    """

    def matrices(weight: Tensor) -> Tensor:
        return format.matrices(format.arrange(weight.detach()))

    wanted = matrices(values if values.dtype in PLAIN_DTYPES else values.float())
    # Products load frozen weights early, so none may start while this runs.
    data, scales = octile.quantize(
        wanted, WEIGHT_BLOCK, power_of_two=format.power_of_two, pdl=False
    )
    if earlier is not None and not (values.is_meta or earlier.scales.is_meta):
        earlier_scales = format.matrices(earlier.scales.to(values.device))
        befores = None if before is None else matrices(before)
        # A matrix at a time, since the temporaries are in FP32.
        for index, matrix in enumerate(wanted):
            parts = matrix, data[index], scales[index], earlier_scales[index]
            if befores is not None:
                _keep_small_update(*parts, befores[index])
            _keep_unchanged_blocks(*parts, earlier.dtype)
    return octile.Quantized(format.joined(data, values.ndim), format.joined(scales, values.ndim))


def round_small_update(master: Tensor, before: Tensor, format: Format) -> bool:
    """Rounds a master weight in place, if the products would lose its change from `before`.

    They do where it lies near e4m3's grid, as one that came from FP8 does. Returns whether it did.
    """
    data, scales = quantize(before, format)
    pairs = format.matrices(format.arrange(master)), format.matrices(scales)
    if torch.equal(master, before) or not any(map(_lies_near_grid, *pairs)):
        return False
    seen = format.dequantize(data, scales, master.dtype)
    data, scales = quantize(master, format, Earlier(scales, master.dtype), seen)
    master.copy_(format.dequantize(data, scales, master.dtype))
    return True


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


def _step(scaled: Tensor) -> Tensor:
    """e4m3 has three bits of fraction, and is evenly spaced below 2^-6."""
    return scaled.abs().clamp(min=2**-6).log2().floor().exp2() / 8


def _lies_near_grid(values: Tensor, scales: Tensor) -> bool:
    """Weights that never were in FP8 lie anywhere between two steps, with a variance of 1/12."""
    scaled = values / _for_each_element(scales, values)
    steps = scaled / _step(scaled)
    return bool((steps - steps.round()).square().sum() / values.count_nonzero() < 1 / 12 - 0.01)


def _keep_small_update(
    values: Tensor, data: Tensor, scales: Tensor, earlier: Tensor, before: Tensor
) -> None:
    """Rounds at random where rounding to nearest would distort an update, such as an adapter's.

    A weight that was in FP8 lies on e4m3's grid. A change of under half a step rounds back, or, if
    the block's scale has moved a little, tips the weight over by a whole step.
    """
    multipliers, update = _for_each_element(scales, values), values.float() - before
    surviving = ((data.float() * multipliers - before) * update).sum() / update.square().sum()
    if abs(surviving - 1) > 0.05 and _lies_near_grid(values, earlier):
        # Seeded by the data, so that replicas agree and successive updates do not.
        generator = torch.Generator(values.device).manual_seed(int(as_bytes(data).sum()))
        noise = torch.rand(values.shape, generator=generator, device=values.device)
        step = _step(scaled := values / multipliers)
        data.copy_(_saturated((scaled / step + noise).floor() * step))
