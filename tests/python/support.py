"""Inputs with exact answers, outputs that show stray writes, and an exact comparison."""

import torch

from octile import Gate
from octile._runtime import planner
from oracle import E4M3, blocks, rounded

OUTPUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32, E4M3]
# With alpha = 0 the sigmoid is exactly one half, so the activation has an exact answer.
BILINEAR = Gate(alpha=0.0, beta=1.0, limit=256.0, quantized_apart=False)
SQUARED_RELU = Gate(limit=256.0, activation="relu2")


def integers(*shape, dtype=E4M3):
    return torch.randint(-3, 4, shape, dtype=torch.int8).to(dtype)


def powers_of_two(*shape):
    return (1 << torch.randint(0, 5, shape)).float() / 4


def per_row(*shape):
    """Small integers with 1x128 power-of-two scales, whose products are exact in FP32."""
    return integers(*shape), powers_of_two(*shape[:-1], blocks(shape[-1]))


def per_block(*shape):
    return integers(*shape), powers_of_two(*shape[:-2], blocks(shape[-2]), blocks(shape[-1]))


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def rows_of(operand, index):
    return tuple(part[index] for part in operand)


def assert_same(actual, expected, note=""):
    """Element by element, after rounding `expected` once. NaN must meet NaN."""
    assert actual.shape == expected.shape
    if expected.dtype != actual.dtype:
        expected = rounded(expected, actual.dtype)
    actual, expected = actual.float(), expected.float()
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if wrong.any():
        places = [tuple(place) for place in wrong.nonzero()[:5].tolist()]
        first = ", ".join(f"{at}: {actual[at].item()} != {expected[at].item()}" for at in places)
        raise AssertionError(f"{int(wrong.sum())} of {wrong.numel()} differ: {first} {note}")


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    error = ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
    assert error < tolerance, f"the relative error is {error:.3g}"


def assert_same_bits(actual, expected):
    """For two state dicts."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (actual[name], tensor))), name


class Guarded:
    """An output full of NaN, with more NaN above, below and beside it."""

    def __init__(self, *shape, dtype=torch.bfloat16, margin=16):
        *leading, rows, columns = shape
        width = (columns + 2 * margin) * dtype.itemsize
        self._memory = torch.full((*leading, rows + 4, width), 0xFF, dtype=torch.uint8).view(dtype)
        self._inside = (..., slice(2, 2 + rows), slice(margin, margin + columns))
        self.out = self._memory[self._inside]

    def check(self, expected, note=""):
        assert_same(self.out, expected, note)
        outside = self._memory.float()
        outside[self._inside] = torch.nan
        assert outside.isnan().all(), f"something was written outside the output {note}"


def one_plan_of_each_kind(run):
    """For each kernel and cluster shape that could run a call, the planner's favourite plan."""
    run()
    kinds = {}
    for plan in planner.candidates():
        kinds.setdefault((plan.kernel, plan.cluster_rows, plan.cluster_cols, plan.k_splits), plan)
    return list(kinds.values())


def unsplit_plans(run):
    return [plan for plan in one_plan_of_each_kind(run) if plan.k_splits == 1]
