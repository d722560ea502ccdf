// Finds the runs of rows that have one expert id, so that the GEMM never looks at padding.
//
// Each warp of one cluster takes a stretch of rows and counts the runs that start there. With the
// counts of the warps before it, it then knows where in the list its own runs go. The GEMM waits
// for these few SMs, so a row costs only what it takes to turn it into two bits.
#include <cooperative_groups.h>

#include "kernels/entries.h"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kWarps = RowRunsParams::kThreads / kWarpSize;
constexpr int kPieceRows = kWarpSize * kWarpSize;

/// A bit for each of a lane's 32 rows. Runs end just before the rows in `ends`.
struct Edges {
  unsigned starts = 0;
  unsigned ends = 0;
};

/// For the piece that starts at `first_row`, up to `end_row`. All lanes call this.
OCTILE_DEVICE Edges find_edges(const RowIds& ids, int first_row, int end_row) {
  constexpr int kBatch = 8;
  const int lane = lane_index();
  const int steps = ceil_div(lesser(end_row - first_row, int{kPieceRows}), kWarpSize);
  Edges edges;
  int earlier = ids.at(first_row - 1);
  int row = first_row + lane;
  int64_t offset = row * ids.stride;
#pragma unroll 1
  for (int first = 0; first < steps; first += kBatch) {
    int batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, row += kWarpSize, offset += kWarpSize * ids.stride) {
      batch[i] = row < ids.rows ? ids.ids[offset] : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int id = ids.group_of(batch[i]);
      const int above = __shfl_sync(kAllLanes, lane == kWarpSize - 1 ? earlier : id, lane - 1);
      const Edges found{__ballot_sync(kAllLanes, (id != above) & (id >= 0)),
                        __ballot_sync(kAllLanes, (id != above) & (above >= 0))};
      if (lane == first + i) edges = found;
      earlier = id;
    }
  }
  return lane < steps ? edges : Edges{};
}

/// `index` is that of the first run to start in the lane's rows.
OCTILE_DEVICE void write_runs(const RowRunsParams& job, Edges edges, int first_row, int index) {
  for (unsigned left = edges.starts | edges.ends; left != 0; left &= left - 1) {
    const int bit = __ffs(static_cast<int>(left)) - 1;
    const int row = first_row + bit;
    if (edges.ends >> bit & 1) job.runs.runs[index - 1].end = row;
    if (edges.starts >> bit & 1) {
      job.runs.runs[index].begin = row;
      job.runs.runs[index++].group = job.ids.at(row);
    }
  }
}

__global__ void __launch_bounds__(RowRunsParams::kThreads)
    row_runs_kernel(const __grid_constant__ RowRunsParams job, bool pdl) {
  __shared__ int warp_runs[kWarps];
  const auto cluster = cooperative_groups::this_cluster();
  const int lane = lane_index();
  const int warps = static_cast<int>(gridDim.x) * kWarps;
  const int warp = cluster_rank() * kWarps + warp_index();
  // The last run ends at the row after the last.
  const int stretch = round_up(ceil_div(job.ids.rows + 1, warps), kWarpSize);
  const int begin = warp * stretch;
  const int end = begin + stretch;
  const int lane_row = begin + lane * kWarpSize;
  const bool has_row = lane_row < lesser(end, job.ids.rows);
  if (has_row) prefetch_to_l2(job.ids.ids + lane_row * job.ids.stride);
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);

  // Backwards, which leaves the first piece's edges at hand. Few stretches have a second.
  Edges edges;
  int runs = 0;
  for (int row = begin + (stretch - 1) / kPieceRows * kPieceRows; row >= begin; row -= kPieceRows) {
    edges = find_edges(job.ids, row, end);
    runs += __popc(edges.starts);
  }
  runs = warp_sum(runs);
  if (lane == 0) warp_runs[warp % kWarps] = runs;
  publish_shared_to_cluster();

  int passed = 0;
#pragma unroll
  for (int other = lane; other < RowRunsParams::kMaxCtas * kWarps; other += kWarpSize) {
    if (other < warp) passed += cluster.map_shared_rank(warp_runs, other / kWarps)[other % kWarps];
  }
  passed = warp_sum(passed);
  cluster_arrive();

  for (int row = begin; row < end; row += kPieceRows) {
    if (row > begin) edges = find_edges(job.ids, row, end);
    const int through_lane = passed + WarpLanes::running_sum(__popc(edges.starts));
    write_runs(job, edges, row + lane * kWarpSize, through_lane - __popc(edges.starts));
    passed = WarpLanes::from_last(through_lane);
  }
  if (warp == warps - 1 && lane == 0) *job.runs.count = passed;
  __syncwarp();
  cluster_wait();  // until no CTA still reads our counts
}

}  // namespace

const void* row_runs_entry() { return reinterpret_cast<const void*>(row_runs_kernel); }

}  // namespace octile::detail
