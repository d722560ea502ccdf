"""A case's tensors, in drawn strides, in one block of bytes that are otherwise poison."""

from typing import NamedTuple

import torch

from oracle import rounded

POISON = 0xFF  # NaN in every floating-point type
GUARD_BYTES = 256
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor):
    return tensor.view(_BITS[tensor.itemsize])


def _round_up(value, unit):
    return -(-value // unit) * unit


class Place(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int  # elements from the first of `bytes`
    bytes: slice

    def view(self, own_bytes):
        typed = own_bytes.view(self.dtype)
        start = typed.storage_offset() + self.misalignment
        return typed.as_strided(self.shape, self.strides, start)

    def within(self, memory):
        return self.view(memory[self.bytes])

    def __repr__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"<{dtype} {list(self.shape)} strides {list(self.strides)} +{self.misalignment}>"


class Memory:
    def __init__(self, draw):
        self._draw = draw
        self._end = 0
        self._before = []  # places and their bits
        self._after = []
        self.places = []

    def input(self, values):
        """Axes that are expanded in `values` stay so."""
        expanded = [axis for axis in range(values.ndim) if values.stride(axis) == 0]
        place = self._place(values.dtype, values.shape, expanded if values.numel() else ())
        for axis in expanded:
            values = values.narrow(axis, 0, min(1, values.shape[axis]))
        self._before.append((place._replace(shape=values.shape), _bits(values)))
        return place

    def contiguous_input(self, values):
        place = self._reserve(values.dtype, values.shape, values.contiguous().stride(), 0)
        self._before.append((place, _bits(values)))
        return place

    def output(self, expected, dtype, old=None):
        """Starts as `old`, or poison. Where `expected` is NaN, nothing may be written."""
        place = self._place(dtype, expected.shape)
        before = _bits(torch.full((dtype.itemsize,), POISON, dtype=torch.uint8).view(dtype))[0]
        if old is not None:
            before = _bits(old.to(dtype))
            self._before.append((place, before))
        after = torch.where(expected.isnan(), before, _bits(rounded(expected, dtype)))
        self._after.append((place, after))
        return place

    def int32_output(self, expected):
        place = self._reserve(torch.int32, expected.shape, expected.contiguous().stride(), 0)
        self._after.append((place, expected.int()))
        return place

    def image(self):
        """The bytes before the call."""
        size = _round_up(self._end, GUARD_BYTES) + GUARD_BYTES
        image = torch.full((size,), POISON, dtype=torch.uint8)
        for place, bits in self._before:
            _bits(place.within(image)).copy_(bits)
        return image

    def check(self, before, after):
        """Each output has the right bits, and no other byte has changed. It overwrites `after`."""
        for place, expected in self._after:
            actual = _bits(place.within(after))
            _check_output(place, actual, expected)
            actual.copy_(_bits(place.within(before)))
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
        is_odd = draw.chance(0.25)
        if draw.chance(0.1):
            axes = draw.shuffled(axes)
        elif draw.chance(0.2):
            axes[1:] = draw.shuffled(axes[1:])
        # Rows of a multiple of 16 bytes are what TMA can address.
        unit = 1 if is_odd else 16 // dtype.itemsize
        strides, stride = [0] * len(shape), 2 if is_odd and draw.chance(0.2) else 1
        for axis in axes:
            strides[axis] = stride
            stride = _round_up(stride * max(shape[axis], 1), unit) + unit * draw.pick(0, 0, 1, 3)
        return self._reserve(dtype, shape, strides, unit * draw.pick(0, 0, 1, 5))

    def _reserve(self, dtype, shape, strides, misalignment):
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        elements = misalignment + 1 + (0 if 0 in shape else reach)
        start = _round_up(self._end, GUARD_BYTES) + GUARD_BYTES
        self._end = start + elements * dtype.itemsize
        place = Place(dtype, tuple(shape), tuple(strides), misalignment, slice(start, self._end))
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
