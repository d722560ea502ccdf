"""A case's tensors, in drawn strides, in one block of bytes that are otherwise poison."""

from typing import NamedTuple

import torch

from oracle import rounded

POISON = 0xFF  # NaN in every floating-point type
GUARD_BYTES = 256
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(_BITS[tensor.itemsize])


def _round_up(value, unit):
    return -(-value // unit) * unit


class Place(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    skipped: int  # elements at the start of `bytes`
    bytes: slice

    def view(self, own_bytes):
        typed = own_bytes.view(self.dtype)
        start = typed.storage_offset() + self.skipped
        return typed.as_strided(self.shape, self.strides, start)

    def within(self, memory):
        return self.view(memory[self.bytes])

    def __repr__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"<{dtype} {list(self.shape)} strides {list(self.strides)} +{self.skipped}>"


class Memory:
    def __init__(self, draw):
        self._draw = draw
        self._end = 0
        self._before = []  # places and their bits
        self._after = []
        self.places = []
        self.places_in_any_strides = []

    def input(self, values):
        """Axes that are expanded in `values` stay so."""
        expanded = [axis for axis in range(values.ndim) if values.stride(axis) == 0]
        place = self._place(values.dtype, values.shape, expanded if values.numel() else ())
        for axis in expanded:
            values = values.narrow(axis, 0, min(1, values.shape[axis]))
        self._before.append((place._replace(shape=values.shape), bits(values)))
        return place

    def contiguous_input(self, values):
        place = self._reserve(values.dtype, values.shape, values.contiguous().stride(), 0)
        self._before.append((place, bits(values)))
        return place

    def column_major_input(self, values):
        place = self._reserve(values.dtype, values.shape, values.mT.contiguous().mT.stride(), 0)
        self._before.append((place, bits(values)))
        return place

    def output(self, expected, dtype, old=None):
        """Starts as `old`, or poison. Where `expected` is NaN, nothing may be written."""
        place = self._place(dtype, expected.shape)
        before = bits(torch.full((dtype.itemsize,), POISON, dtype=torch.uint8).view(dtype))[0]
        if old is not None:
            before = bits(old.to(dtype))
            self._before.append((place, before))
        after = torch.where(expected.isnan(), before, bits(rounded(expected, dtype)))
        self._after.append((place, after))
        return place

    def int32_output(self, expected):
        place = self._reserve(torch.int32, expected.shape, expected.contiguous().stride(), 0)
        self._after.append((place, expected.int()))
        return place

    @property
    def outputs(self):
        return [place for place, _ in self._after]

    def image(self):
        """The bytes before the call."""
        size = _round_up(self._end, GUARD_BYTES) + GUARD_BYTES
        image = torch.full((size,), POISON, dtype=torch.uint8)
        for place, values in self._before:
            bits(place.within(image)).copy_(values)
        return image

    def check(self, before, after):
        """Each output has the right bits, and no other byte has changed. It overwrites `after`."""
        for place, expected in self._after:
            actual = bits(place.within(after))
            _check_output(place, actual, expected)
            actual.copy_(bits(place.within(before)))
        if not torch.equal(before.view(torch.int64), after.view(torch.int64)):
            strays = (before != after).nonzero().flatten().tolist()
            place = min(self.places, key=lambda place: _distance(place.bytes, strays[0]))
            raise AssertionError(
                f"{len(strays)} bytes were written outside the outputs, "
                f"first at byte {strays[0] - place.bytes.start} of {place}"
            )

    def _place(self, dtype, shape, expanded=()):
        draw = self._draw
        axes = [axis for axis in reversed(range(len(shape))) if axis not in expanded]
        first_shuffled = draw.pick(*[len(axes)] * 7, 1, 1, 0)
        shuffled = axes[:first_shuffled] + draw.shuffled(axes[first_shuffled:])
        axes = draw.option("axis_order", lambda _: shuffled)(axes)
        # Rows of a multiple of 16 bytes are what TMA can address.
        is_unaligned = draw.option("is_unaligned", draw.chance(0.25))
        unit = 1 if is_unaligned else 16 // dtype.itemsize
        strides = [0] * len(shape)
        stride = draw.option("step", 2 if is_unaligned and draw.chance(0.2) else 1)
        for axis in axes:
            strides[axis] = stride
            padding = unit * draw.option("padding", draw.pick(0, 0, 1, 3))
            stride = _round_up(stride * max(shape[axis], 1), unit) + padding
        start = unit * draw.option("start", draw.pick(0, 0, 1, 5))
        self.places_in_any_strides.append(self._reserve(dtype, shape, strides, start))
        return self.places[-1]

    def _reserve(self, dtype, shape, strides, skipped):
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        elements = skipped + 1 + (0 if 0 in shape else reach)
        start = _round_up(self._end, GUARD_BYTES) + GUARD_BYTES
        self._end = start + elements * dtype.itemsize
        place = Place(dtype, tuple(shape), tuple(strides), skipped, slice(start, self._end))
        self.places.append(place)
        return place


def _distance(span, position):
    return max(span.start - position, position - span.stop, 0)


def _check_output(place, actual, expected):
    wrong = actual != expected
    if not wrong.numpy().any():
        return
    if place.dtype.is_floating_point:
        wrong &= (actual | expected) << 1 != 0  # a zero may have either sign
    if wrong.numpy().any():
        actual, expected = actual.view(place.dtype), expected.view(place.dtype)
        firsts = [tuple(at) for at in wrong.nonzero()[:5].tolist()]
        examples = ", ".join(f"{at}: {actual[at].item()} != {expected[at].item()}" for at in firsts)
        raise AssertionError(f"{int(wrong.sum())} elements of {place} differ: {examples}")
