"""The Triton kernels that `glue` launches. Importing this needs Triton.

Each works on tiles of [groups, 128], where a group is the part of a row that shares a scale.
"""

# Triton gives annotations a meaning of its own, so only compile-time arguments have one.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl
from triton.language.extra import cuda

_GROUP = tl.constexpr(128)
_E4M3_MAX = tl.constexpr(448.0)
_LEAST_AMAX = tl.constexpr(1e-4)  # as in DeepGEMM's own quantizers


@triton.jit
def _await_inputs(DEPENDENT: tl.constexpr):
    """No memory may be touched before this. The next kernel may start as soon as it returns."""
    if DEPENDENT:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def _tile(first_group, GROUPS: tl.constexpr):
    """Its groups' numbers, and its elements' columns."""
    groups = first_group + tl.arange(0, GROUPS)
    return groups, tl.expand_dims(groups * _GROUP, 1) + tl.expand_dims(tl.arange(0, _GROUP), 0)


@triton.jit
def _own_piece(GROUPS: tl.constexpr):
    """This program's row and tile."""
    groups, columns = _tile(tl.program_id(0) * GROUPS, GROUPS)
    return tl.program_id(1).to(tl.int64), groups, columns


@triton.jit
def _read(row_start, columns, width):
    return tl.load(row_start + columns, mask=columns < width, other=0.0).to(tl.float32)


@triton.jit
def _write_quantized(values, row_data, row_scales, scale_stride, groups, columns, width):
    amax = tl.maximum(tl.max(tl.abs(values), axis=1), _LEAST_AMAX)
    tl.store(row_scales + groups * scale_stride, amax / _E4M3_MAX, mask=groups * _GROUP < width)
    scaled = values * tl.expand_dims(_E4M3_MAX / amax, 1)
    tl.store(row_data + columns, scaled.to(tl.float8e4nv), mask=columns < width)


@triton.jit(do_not_specialize=["scale_stride"])
def quantize(
    x, data, scales, x_stride, scale_stride, width,
    SWIGLU: tl.constexpr, GROUPS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    row, groups, columns = _own_piece(GROUPS)
    _await_inputs(DEPENDENT)
    values = _read(x + row * x_stride, columns, width)
    if SWIGLU:
        ups = _read(x + row * x_stride + width, columns, width)
        values = values * tl.sigmoid(values) * ups
    _write_quantized(values, data + row * width, scales + row, scale_stride, groups, columns, width)


@triton.jit(do_not_specialize=["scale_stride"])
def add_rms_norm_quantize(
    x, residual, weight, total, data, scales, scale_stride, width, eps,
    GROUPS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    groups, columns = _tile(0, GROUPS)
    start = row * width
    _await_inputs(DEPENDENT)
    sums = _read(x + start, columns, width) + _read(residual + start, columns, width)
    factors = _read(weight, columns, width)
    tl.store(total + start + columns, sums.to(total.dtype.element_ty), mask=columns < width)
    normed = sums * tl.rsqrt(tl.sum(sums * sums) / width + eps) * factors
    _write_quantized(normed, data + start, scales + row, scale_stride, groups, columns, width)


@triton.jit
def copy(x, out, x_stride, width, GROUPS: tl.constexpr):
    row, _, columns = _own_piece(GROUPS)
    values = tl.load(x + row * x_stride + columns, mask=columns < width)
    tl.store(out + row * width + columns, values, mask=columns < width)
