// What a CTA asks the caches for ahead of time. L2 may be asked while the previous kernel still
// runs, since it sees that kernel's writes. L1 may not.
#pragma once

#include "gemm/sm90/pipeline/config.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {

/// Asks for the routing values, which the scheduler would otherwise wait for 32 at a time. For
/// a whole warp.
template <class Prefetch>
OCTILE_DEVICE void prefetch_routing(const Groups& groups, Prefetch prefetch) {
  constexpr int kValuesPerSector = 8;
  constexpr int kMostValues = 1024;
  if (groups.grouping == Grouping::kList) return;
  // Usually each group is one run.
  const bool are_runs = groups.grouping == Grouping::kRuns;
  const int64_t values =
      are_runs ? RowRuns::bytes(lesser(groups.count, groups.extent.rows)) / int{sizeof(int)}
               : groups.count;
  const int64_t stride = are_runs ? 1 : groups.routing_stride;
#pragma unroll 1
  for (int value = lane_index() * kValuesPerSector; value < lesser<int64_t>(values, kMostValues);
       value += kWarpSize * kValuesPerSector) {
    prefetch(static_cast<const int*>(groups.routing) + value * stride);
  }
}

/// Asks L2 for a tile of the output's addend, so that adding to it does not wait for memory. kLanes
/// threads share the work.
template <class Config, int kLanes>
OCTILE_DEVICE void prefetch_addend(const Output& output, const Tile& tile) {
  constexpr int kLineBytes = 128;
  const Matrix& matrix = output.addend();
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

}  // namespace octile::detail
