// The warp that zeroes the output between a group's end and its alignment boundary, when asked to.
#pragma once

#include "kernels/octet.cuh"
#include "kernels/pipeline.cuh"

namespace octile::detail {

template <class Config>
OCTILE_DEVICE void zero_padding(const GemmParams& params) {
  constexpr int kOctetsPerRow = Config::kTileCols / kOctet;
  const Output& output = params.binding.output;
  const Matrix& matrix = output.values;
  wait_for_previous_kernel();

  TileCursor tiles;
  for (Tile tile; (tile = tiles.front()).exists();) {
    tiles.pop_as_warp();
#pragma unroll 1
    for (int index = lane_index(); index < tile.padding_rows * kOctetsPerRow; index += kWarpSize) {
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
}

}  // namespace octile::detail
