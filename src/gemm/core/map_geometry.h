// The addresses, sizes and strides of the tensor maps. The host encodes them; for lists, a kernel.
#pragma once

#include "gemm/core/kernel_table.h"
#include "gemm/core/problem.h"
#include "sm90/tensor_map.h"

namespace octile::detail {

/// A stride of 0 belongs to a dimension of size 1. TMA is given a plausible one.
OCTILE_PORTABLE int64_t map_stride(const Matrix& matrix, int64_t stride, int cols) {
  const int64_t elements = stride != 0 ? stride : round_up(greater(cols, 1), kTmaAlignment);
  return elements * element_bytes(matrix.dtype);
}

/// (K, row, group).
OCTILE_PORTABLE MapGeometry operand_geometry(const Matrix& matrix, int groups, int rows, int k) {
  return {matrix.data,
          3,
          {greater(k, 1), greater(rows, 1), matrix.group_stride != 0 ? groups : 1},
          {map_stride(matrix, matrix.row_stride, k), map_stride(matrix, matrix.group_stride, k)}};
}

/// (column, row in a box, end row, group), from an address one box before the output.
///
/// Row i of a box at (c, 16 - r, e, g) is in bounds only if i < r, and is then output row e - r +
/// i. So one map can cut a store off after any number of rows, wherever a group happens to end.
OCTILE_PORTABLE MapGeometry output_geometry(const Problem& problem, int groups) {
  const Matrix& matrix = problem.output.values;
  const int cols = problem.output.column(greater(problem.n, 1) - 1) + 1;
  const int64_t row_bytes = map_stride(matrix, matrix.row_stride, cols);
  return {static_cast<const uint8_t*>(matrix.data) - kWarpRows * row_bytes,
          4,
          {cols, kWarpRows, problem.m + 1, matrix.group_stride != 0 ? groups : 1},
          {row_bytes, row_bytes, map_stride(matrix, matrix.group_stride, cols)}};
}

}  // namespace octile::detail
