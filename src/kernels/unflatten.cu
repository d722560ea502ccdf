// Copies flat groups into their padded layout. A CTA takes a K block of some rows at a time.
#include "kernels/entries.h"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

OCTILE_DEVICE void unflatten(const Unflattening& job) {
  constexpr int kWarps = UnflattenParams::kThreads / kWarpSize;
  constexpr int kBytesPerLane = kBlock / kWarpSize;
  const BlockGrid grid{1, job.groups.extent.k_blocks, ceil_div(job.rows, kBlock)};
  const int warp = warp_index();
  const int k = lane_index() * kBytesPerLane;
  PaddedBlockFinder<WarpLanes> finder;
  for (int64_t index = blockIdx.x; index < grid.count(); index += gridDim.x) {
    const auto [matrix, k_block, row_block] = grid.locate(index);
    const PaddedBlock block = finder.find(job.groups, job.total_k, k_block);
    const int end_row = lesser(job.rows, (row_block + 1) * kBlock);
#pragma unroll 4
    for (int row = row_block * kBlock + warp; row < end_row; row += kWarps) {
      *reinterpret_cast<uchar4*>(job.padded_block(row, k_block) + k) = {
          job.byte(block, row, k), job.byte(block, row, k + 1), job.byte(block, row, k + 2),
          job.byte(block, row, k + 3)};
    }
  }
}

__global__ void __launch_bounds__(UnflattenParams::kThreads, 4)
    unflatten_kernel(const __grid_constant__ UnflattenParams params, bool pdl) {
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
#pragma unroll 1
  for (const Unflattening& job : params.operands) unflatten(job);
}

}  // namespace

const void* unflatten_entry() { return reinterpret_cast<const void*>(unflatten_kernel); }

}  // namespace octile::detail
