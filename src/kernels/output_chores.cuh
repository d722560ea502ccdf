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

/// For a whole warp.
OCTILE_DEVICE void zero_row(const GemmParams& params, int group, int row) {
  const Output& output = params.binding.output;
  const Matrix& matrix = output.values;
  const int cols = params.groups.extent.cols;
  int first_col = 0;
  if (output.head_gap == 0 && matrix.has_aligned_rows(sizeof(uint4))) {
    const int bytes = element_bytes(matrix.dtype);
    const int cols_per_vector = int{sizeof(uint4)} / bytes;
    auto* vectors = reinterpret_cast<uint4*>(static_cast<uint8_t*>(matrix.data) +
                                             matrix.offset(group, row, 0) * bytes);
    const int count = cols / cols_per_vector;
#pragma unroll 4
    for (int i = lane_index(); i < count; i += kWarpSize) vectors[i] = {};
    first_col = count * cols_per_vector;
  }
#pragma unroll 1
  for (int col = first_col + lane_index(); col < cols; col += kWarpSize) {
    matrix.store(group, row, output.column(col), 0.0F);
  }
  if (!params.activation.quantizes()) return;
#pragma unroll 1
  for (int col = lane_index() * kBlock; col < cols; col += kWarpSize * kBlock) {
    params.activation.store_scale(group, row, col, 0.0F);
  }
}

/// Zeroes this CTA's share of the rows that no group covers. For a whole warp.
OCTILE_DEVICE void zero_unused_rows(const GemmParams& params) {
  const int ctas = static_cast<int>(gridDim.x);
  for_each_gap<WarpLanes>(params.groups, [&](int group, Span gap) {
    if (!__any_sync(kAllLanes, gap.size() > 0)) return;
    // CTAs take rows in turn. Each matrix starts with another, in case all have their gap alike.
    const int turn = (gap.begin + group) % ctas;
    const int own_row = gap.begin + (static_cast<int>(blockIdx.x) + ctas - turn) % ctas;
    for (unsigned lanes = __ballot_sync(kAllLanes, own_row < gap.end); lanes != 0;
         lanes &= lanes - 1) {
      const int lane = __ffs(static_cast<int>(lanes)) - 1;
      const int matrix = __shfl_sync(kAllLanes, group, lane);
      const int end = __shfl_sync(kAllLanes, gap.end, lane);
#pragma unroll 1
      for (int row = __shfl_sync(kAllLanes, own_row, lane); row < end; row += ctas) {
        zero_row(params, matrix, row);
      }
    }
  });
}

}  // namespace octile::detail
