// Finds the runs of rows that have one expert id, so that the GEMM never looks at padding.
//
// Each warp of one cluster takes a stretch of rows and counts the runs that start there. With the
// counts of the warps before it, it then knows where in the list its own runs go.
#include <cooperative_groups.h>

#include "kernels/entries.h"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

static_assert(RowRunsParams::kThreads == kWarpSize * kWarpSize, "a lane reads each warp's count");

OCTILE_DEVICE bool starts_run(const RowIds& ids, int row) {
  const int id = ids.at(row);
  return (id >= 0) & (id != ids.at(row - 1));
}

__global__ void __launch_bounds__(RowRunsParams::kThreads)
    row_runs_kernel(const __grid_constant__ RowRunsParams job) {
  __shared__ int warp_runs[kWarpSize];
  const auto cluster = cooperative_groups::this_cluster();
  const int lane = lane_index();
  const int warps = static_cast<int>(gridDim.x) * kWarpSize;
  const int warp_in_cta = warp_index();
  const int warp = cluster_rank() * kWarpSize + warp_in_cta;
  const int stretch = round_up(ceil_div(job.ids.rows, warps), kWarpSize);
  const int begin = warp * stretch + lane;
  for (int row = begin; row < lesser(begin + stretch, job.ids.rows); row += kWarpSize) {
    prefetch_to_l2(job.ids.ids + row * job.ids.stride);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();

  int runs = 0;
#pragma unroll 8
  for (int step = 0; step < stretch; step += kWarpSize) runs += starts_run(job.ids, begin + step);
  runs = warp_sum(runs);
  if (lane == 0) warp_runs[warp_in_cta] = runs;
  cluster.sync();

  int passed = 0;
  for (int other = lane; other < warp; other += kWarpSize) {
    passed += cluster.map_shared_rank(warp_runs, other / kWarpSize)[lane];
  }
  passed = warp_sum(passed);
  cluster_arrive();

  for (int step = 0; step < stretch; step += kWarpSize) {
    const int row = begin + step;
    const int id = job.ids.at(row);
    const bool starts = starts_run(job.ids, row);
    const unsigned starting_lanes = __ballot_sync(kAllLanes, starts);
    const int index = passed + __popc(starting_lanes << (kWarpSize - 1 - lane)) - 1;
    if (starts) {
      job.runs.runs[index].begin = row;
      job.runs.runs[index].group = id;
    }
    if (id >= 0 && id != job.ids.at(row + 1)) job.runs.runs[index].end = row + 1;
    passed += __popc(starting_lanes);
  }
  if (warp == warps - 1 && lane == 0) *job.runs.count = passed;
  __syncwarp();
  cluster_wait();  // until no CTA still reads our counts
}

}  // namespace

const void* row_runs_entry() { return reinterpret_cast<const void*>(row_runs_kernel); }

}  // namespace octile::detail
