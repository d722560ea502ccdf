// Zeroes the output between a group's end and its alignment boundary.
#pragma once

#include "kernels/config.cuh"
#include "kernels/octet.cuh"

namespace octile::detail {

/// Called by kLanes consecutive threads, for the padding rows below a tile.
template <class Config, int kLanes>
OCTILE_DEVICE void zero_padding(const Output& output, const Tile& tile) {
  constexpr int kOctetsPerRow = Config::kTileCols / kOctet;
  const Matrix& matrix = output.values;
#pragma unroll 1
  for (int index = static_cast<int>(threadIdx.x % kLanes); index < tile.padding_rows * kOctetsPerRow; index += kLanes) {
    const int row = tile.first_row + tile.rows + index / kOctetsPerRow;
    const int col = tile.first_col + index % kOctetsPerRow * kOctet;
    const int count = lesser(tile.first_col + tile.cols - col, int{kOctet});
    if (output.vectorized && count == kOctet) {
      store_octet(matrix.data, matrix.offset(tile.group, row, output.column(col)), matrix.dtype, {});
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) matrix.store(tile.group, row, output.column(col + i), 0.0F);
    }
  }
}

}  // namespace octile::detail
