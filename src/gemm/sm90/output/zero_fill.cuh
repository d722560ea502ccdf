// Writes zeros to the rows of the output that belong to no group.
#pragma once

#include "gemm/sm90/pipeline/config.cuh"
#include "sm90/grid.cuh"
#include "sm90/vec8.cuh"

namespace octile::detail {

/// Zeroes every `step`-th of some rows. For a whole warp.
OCTILE_DEVICE void zero_rows(const GemmParams& params, int group, Span rows, int step) {
  const Output& output = params.descriptors.output;
  const Matrix& matrix = output.values;
  const int cols = params.groups.extent.cols;
  const int64_t bytes = element_bytes(matrix.dtype);
  if (output.head_gap == 0 && matrix.has_aligned_rows(sizeof(uint4)) &&
      cols * bytes % sizeof(uint4) == 0) {
    uint8_t* start =
        static_cast<uint8_t*>(matrix.data) + matrix.offset(group, rows.begin, 0) * bytes;
    const int vectors = static_cast<int>(cols * bytes / sizeof(uint4));
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; row += step) {
#pragma unroll 4
      for (int i = lane_index(); i < vectors; i += kWarpSize)
        __stcs(reinterpret_cast<uint4*>(start) + i, uint4{});  // they need no place in L2
      start += step * matrix.row_stride * bytes;
    }
  } else {
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; row += step) {
#pragma unroll 1
      for (int col = lane_index(); col < cols; col += kWarpSize) {
        matrix.store(group, row, output.column(col), 0.0F);
      }
    }
  }
  if (!params.activation.quantizes()) return;
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; row += step) {
#pragma unroll 1
    for (int col = lane_index() * kBlock; col < cols; col += kWarpSize * kBlock) {
      params.activation.store_scale(group, row, col, 0.0F);
    }
  }
}

/// Zeroes a warp's share of the padding rows below a tile, from its group's end to the alignment
/// boundary. The tiles across the group take whole rows in turn, which suits memory best.
template <class Config, int kWarps>
OCTILE_DEVICE void zero_padding(const GemmParams& params, const Tile& tile, int warp) {
  if (Config::kIsList || Config::kHasOneTile || !uniform(tile.padding_rows > 0 && tile.cols > 0))
    return;
  const int tiles = ceil_div(params.groups.extent.cols, Config::kTileCols);
  const int begin = tile.first_row + tile.rows;
  const int own = warp * tiles + tile.first_col / Config::kTileCols;
  zero_rows(params, tile.group, {begin + own, begin + tile.padding_rows}, kWarps * tiles);
}

/// Zeroes a warp's share of the rows that no group covers, if the tile that marks the `end` asks
/// for that. kWarps warps of each CTA call this.
template <class Config, int kWarps>
OCTILE_DEVICE void zero_unused_rows(const GemmParams& params, const Tile& end, int warp) {
  if (Config::kIsList || Config::kHasOneTile || !uniform(end.leaves_rows_to_zero)) return;
  wait_for_previous_kernel();  // which a warp that had no tile may not have done
  const int warps = static_cast<int>(gridDim.x) * kWarps;
  const int own_number = static_cast<int>(warp * gridDim.x + blockIdx.x);
  for_each_gap<WarpLanes>(params.groups, [&](int group, Span gap) {
    if (!__any_sync(kAllLanes, gap.size() > 0)) return;
    // The grid's warps take a gap's rows in turn. The first row goes to a different warp for each
    // matrix, or a few warps would do all the work when every matrix has the same short gap.
    const int first_warp = (gap.begin + group) % warps;
    const int own_row = gap.begin + (own_number + warps - first_warp) % warps;
    for (unsigned lanes = __ballot_sync(kAllLanes, own_row < gap.end); lanes != 0;
         lanes &= lanes - 1) {
      const int lane = __ffs(static_cast<int>(lanes)) - 1;
      const auto of_lane = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
      zero_rows(params, of_lane(group), {of_lane(own_row), of_lane(gap.end)}, warps);
    }
  });
}

}  // namespace octile::detail
