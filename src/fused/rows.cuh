// The rows that a fused step reads, and the quantized ones that it ends in.
//
// Each kernel is compiled twice. With kIsAligned, which the host finds out, every access is a whole
// aligned Vec8, and the kernel has no code for any other.
#pragma once

#include <algorithm>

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

  [[nodiscard]] bool is_aligned_with(std::initializer_list<const Matrix*> inputs) const {
    const auto is_aligned = [](const Matrix* matrix) {
      return matrix->data == nullptr || matrix->has_aligned_vec8s();
    };
    return cols % kVecSize == 0 && is_aligned(&output.data) &&
           std::ranges::all_of(inputs, is_aligned);
  }
};

inline void check_rows(Checker& check, const TensorView& x) {
  check.tensor("x", x, kPlainTypes);
  check.rank("x", x, 1, 3, "[K], [rows, K] or [B, rows, K]");
}

/// One row of an unquantized matrix. Of each Vec8, only the first `count` elements exist.
template <DType kType, bool kIsAligned>
class PlainRow {
 public:
  OCTILE_DEVICE PlainRow(const Matrix& matrix, Row at)
      : row_{static_cast<uint8_t*>(matrix.data) +
                 matrix.offset(at.matrix, at.row, 0) * element_bytes(kType),
             0, 0, kIsAligned ? 1 : matrix.col_stride} {}

  /// Elements that do not exist are zeros.
  [[nodiscard]] OCTILE_DEVICE PackedVec8<kType> load(int col, int count) const {
    PackedVec8<kType> packed;
    if (count <= 0) return packed;
    kIsAligned ? packed.load_vector(row_, col)
               : packed.load_elements(row_, col * row_.col_stride, count);
    return packed;
  }

  OCTILE_DEVICE void store(int col, int count, const PackedVec8<kType>& packed) const {
    if (count <= 0) return;
    kIsAligned ? packed.store_vector(row_, col)
               : packed.store_elements(row_, col * row_.col_stride, count);
  }

 private:
  Matrix row_;
};

template <bool kIsAligned>
class QuantizedRow {
 public:
  OCTILE_DEVICE QuantizedRow(const RowOutput& out, Row at)
      : data_(static_cast<uint8_t*>(out.output.data.data) +
              out.output.data.offset(at.matrix, at.row, 0)),
        scales_(static_cast<float*>(out.output.scales.values.data) +
                out.output.scales.values.offset(at.matrix, at.row, 0)),
        data_stride_(kIsAligned ? 1 : out.output.data.col_stride),
        scale_stride_(out.output.scales.values.col_stride),
        rule_(out.rule) {}

  /// All lanes call this, and each 16 hold a block. Only the first `count` values exist.
  OCTILE_DEVICE void store(int col, int count, Vec8& values) const {
    if (count < kVecSize) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) values[i] = !kIsAligned && i < count ? values[i] : 0.0F;
    }
    const float scale = divide_by_scale(rule_, values);
    if (count <= 0) return;
    store_e4m3(data_ + col * data_stride_, data_stride_, pack_e4m3(values), count, kIsAligned);
    if (col % kBlock == 0) scales_[(col >> kBlockShift) * scale_stride_] = scale;
  }

 private:
  uint8_t* data_;
  float* scales_;
  int64_t data_stride_;
  int64_t scale_stride_;
  ScaleRule rule_;
};

}  // namespace octile::detail
