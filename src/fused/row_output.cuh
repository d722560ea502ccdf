// The quantized rows that every fused step ends in.
#pragma once

#include "check/scales.h"
#include "check/views.h"
#include "octile/fused.h"
#include "sm90/packed_vec8.cuh"
#include "sm90/quantize_vec8.cuh"

namespace octile::detail {

/// One row of a batch of matrices.
struct Row {
  int matrix;
  int row;
};

struct RowOutput {
  int matrices;
  int rows;  // in each
  int cols;
  QuantizedMatrix output;
  ScaleRule rule;

  /// `shape` is the result's. The caller checks that `out` is apart from the inputs.
  RowOutput(Checker& check, const Operand& out, const TensorView& shape,
            const FusedOptions& options)
      : matrices(shape.rank > 2 ? static_cast<int>(shape.size(-3)) : 1),
        rows(shape.rank > 1 ? static_cast<int>(shape.size(-2)) : 1),
        cols(static_cast<int>(shape.size(-1))),
        rule(check_scale_rule(check, options.amax_floor, options.power_of_two)) {
    output = check_per_row_output(check, {"out", "out's scales"}, out, shape);
  }

  [[nodiscard]] OCTILE_PORTABLE int all_rows() const { return matrices * rows; }
  [[nodiscard]] OCTILE_PORTABLE Row locate(unsigned row) const {
    const unsigned matrix = matrices > 1 ? row / rows : 0;
    return {static_cast<int>(matrix), static_cast<int>(row - matrix * rows)};
  }

  /// For the CPU. It overwrites the row's `values`.
  void store_row(Row at, float* values) const {
    for (int first = 0; first < cols; first += kBlock) {
      const int count = lesser(cols - first, kBlock);
      const float scale = rule.divide_by_scale(values + first, count);
      output.scales.values.store(at.matrix, at.row, first / kBlock, scale);
    }
    for (int col = 0; col < cols; ++col) output.data.store(at.matrix, at.row, col, values[col]);
  }

  /// All lanes call this, and each 16 hold a block. Only the first `count` values exist.
  OCTILE_DEVICE void store(Row at, int col, int count, Vec8& values) const {
    if (count < kVecSize) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) values[i] = i < count ? values[i] : 0.0F;
    }
    const float scale = divide_by_scale(rule, values);
    if (count <= 0) return;
    const Matrix& data = output.data;
    store_e4m3(static_cast<uint8_t*>(data.data) + data.offset(at.matrix, at.row, col),
               data.col_stride, pack_e4m3(values), count,
               count >= kVecSize && data.has_aligned_vec8s());
    const Matrix& scales = output.scales.values;
    if (col % kBlock == 0) {
      static_cast<float*>(scales.data)[scales.offset(at.matrix, at.row, col / kBlock)] = scale;
    }
  }
};

inline void check_rows(Checker& check, const TensorView& x) {
  check.tensor("x", x, kPlainTypes);
  check.rank("x", x, 1, 3, "[K], [rows, K] or [B, rows, K]");
}

/// Starts loading up to `count` elements. The rest are zeros.
template <DType kType>
OCTILE_DEVICE PackedVec8<kType> load_packed(const Matrix& matrix, Row at, int col, int count) {
  PackedVec8<kType> packed;
  const int64_t offset = matrix.offset(at.matrix, at.row, col);
  if (count >= kVecSize && matrix.has_aligned_vec8s()) {
    packed.load_vector(matrix, offset);
  } else if (count > 0) {
    packed.load_elements(matrix, offset, count);
  }
  return packed;
}

}  // namespace octile::detail
