// What TMA needs to know of a tensor, and which tensors it can address.
#pragma once

#include "core/matrix.h"

namespace octile::detail {

inline constexpr int kTmaAlignment = 16;

struct MapGeometry {
  const void* address;
  int rank;
  int sizes[4];
  int64_t stride_bytes[3];  // of dimensions 1 and up
};

OCTILE_PORTABLE bool tma_can_address(const Matrix& matrix, int rows) {
  constexpr int64_t kStrideLimit = int64_t{1} << 38;
  return matrix.has_aligned_rows(kTmaAlignment) && (rows == 1 || matrix.row_stride > 0) &&
         matrix.group_stride >= 0 && greater(matrix.row_stride, matrix.group_stride) < kStrideLimit;
}

}  // namespace octile::detail
