// Work on the output that needs no sums, and so is done by kLanes consecutive producer threads.
#pragma once

#include "kernels/config.cuh"
#include "kernels/octet.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {

/// Asks L2 for a tile of the output, so that adding to it does not wait for memory.
template <class Config, int kLanes>
OCTILE_DEVICE void prefetch_old_output(const Output& output, const Tile& tile) {
  constexpr int kLineBytes = 128;
  const Matrix& matrix = output.values;
  if (matrix.col_stride != 1 || output.head_gap != 0) return;
  const int bytes = element_bytes(matrix.dtype);
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x % kLanes); row < tile.rows; row += kLanes) {
    const uint8_t* start = static_cast<const uint8_t*>(matrix.data) +
                           matrix.offset(tile.group, tile.first_row + row, tile.first_col) * bytes;
#pragma unroll 1
    for (int byte = 0; byte < tile.cols * bytes; byte += kLineBytes) prefetch_to_l2(start + byte);
  }
}

/// Zeroes the padding rows below a tile, from its group's end to the alignment boundary.
template <class Config, int kLanes>
OCTILE_DEVICE void zero_padding(const Output& output, const Tile& tile) {
  constexpr int kOctetsPerRow = Config::kTileCols / kOctet;
  const Matrix& matrix = output.values;
#pragma unroll 1
  for (int index = static_cast<int>(threadIdx.x % kLanes);
       index < tile.padding_rows * kOctetsPerRow; index += kLanes) {
    const int row = tile.first_row + tile.rows + index / kOctetsPerRow;
    const int col = tile.first_col + index % kOctetsPerRow * kOctet;
    const int count = lesser(tile.first_col + tile.cols - col, int{kOctet});
    if (output.vectorized && count == kOctet) {
      store_octet(matrix.data, matrix.offset(tile.group, row, output.column(col)), matrix.dtype,
                  {});
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) matrix.store(tile.group, row, output.column(col + i), 0.0F);
    }
  }
}

}  // namespace octile::detail
