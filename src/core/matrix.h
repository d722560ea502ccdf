// Strided matrices, as the back ends see every tensor.
#pragma once

#include "core/numeric.h"

namespace octile::detail {

/// Kernels move this many consecutive elements as one vector, a Vec8, where alignment allows.
inline constexpr int kVecSize = 8;

/// One matrix per group. Strides are in elements, and a stride of 0 broadcasts.
struct Matrix {
  void* data = nullptr;
  int64_t group_stride = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] OCTILE_PORTABLE int64_t offset(int group, int row, int col) const {
    return group * group_stride + row * row_stride + col * col_stride;
  }
  [[nodiscard]] OCTILE_PORTABLE float load(int group, int row, int col) const {
    return load_float(data, offset(group, row, col), dtype);
  }
  [[nodiscard]] OCTILE_PORTABLE float load_or(float absent, int group, int row, int col) const {
    return data != nullptr ? load(group, row, col) : absent;
  }
  OCTILE_PORTABLE void store(int group, int row, int col, float value) const {
    store_float(data, offset(group, row, col), dtype, value);
  }

  /// Whether every row is contiguous and starts on a multiple of `bytes`, a power of two.
  [[nodiscard]] OCTILE_PORTABLE bool has_aligned_rows(int bytes) const {
    const int64_t stride_bits = (group_stride | row_stride) * element_bytes(dtype);
    return col_stride == 1 && ((reinterpret_cast<intptr_t>(data) | stride_bits) & (bytes - 1)) == 0;
  }

  [[nodiscard]] OCTILE_PORTABLE bool has_aligned_vec8s() const {
    return has_aligned_rows(lesser(kVecSize * element_bytes(dtype), 16));
  }

  /// The part from a row and a column on. A matrix without data stays so.
  [[nodiscard]] OCTILE_PORTABLE Matrix from(int row, int col) const {
    Matrix part = *this;
    if (data != nullptr)
      part.data = static_cast<uint8_t*>(data) + offset(0, row, col) * element_bytes(dtype);
    return part;
  }

  [[nodiscard]] OCTILE_PORTABLE Matrix transposed() const {
    return {data, group_stride, col_stride, row_stride, dtype};
  }
};

/// An operand's scales: one column per block of K. Absent scales are 1.
struct Scales {
  Matrix values;
  int row_shift = 0;  // kBlockShift where 128 rows share a scale

  [[nodiscard]] OCTILE_PORTABLE float at(int group, int row, int k_block) const {
    return values.load_or(1.0F, group, row >> row_shift, k_block);
  }
  [[nodiscard]] OCTILE_PORTABLE bool differ_within_block() const {
    return row_shift == 0 && values.row_stride != 0;
  }
};

}  // namespace octile::detail
