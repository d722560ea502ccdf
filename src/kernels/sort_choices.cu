// A stable counting sort of many choices by expert.
//
// A CTA reads all the choices, and places those of 32 experts, so CTAs need not talk. Each warp
// takes a stretch of the choices, and each of its lanes keeps the next free row of one expert.
#include "kernels/entries.h"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kWarps = kSortThreads / kWarpSize;
static_assert(kSortExpertsPerCta == kWarpSize && kWarps == kWarpSize);

/// Calls `visit(choice, expert)` on all lanes, for the choices of this warp's stretch in order.
template <class Visit>
OCTILE_DEVICE void for_each_choice(const Choices& choices, int warp, Visit visit) {
  constexpr int kBatch = 8;  // loads in flight
  const int stretch = round_up(ceil_div(choices.count(), kWarps), kWarpSize);
  const int end = (warp + 1) * stretch;
  for (int first = warp * stretch; first < end; first += kBatch * kWarpSize) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      experts[i] = choices.expert(first + i * kWarpSize + lane_index());
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarpSize < end) visit(first + i * kWarpSize + lane_index(), experts[i]);
    }
  }
}

/// The lanes whose `target` is this lane's index.
OCTILE_DEVICE unsigned lanes_naming_mine(int target) {
  unsigned lanes = __ballot_sync(kAllLanes, 0 <= target && target < kWarpSize);
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    const unsigned with_bit = __ballot_sync(kAllLanes, target & bit);
    lanes &= lane_index() & bit ? with_bit : ~with_bit;
  }
  return lanes;
}

__global__ void __launch_bounds__(kSortThreads, 1)
    sort_choices_kernel(const __grid_constant__ Sorting job) {
  __shared__ int counts[kWarps][kWarpSize];  // by stretch and expert
  __shared__ int earlier_counts[kWarps];     // by stretch, for the experts of the CTAs before
  const int warp = warp_index();
  const int lane = lane_index();
  const int first_expert = static_cast<int>(blockIdx.x) * kWarpSize;
  counts[warp][lane] = 0;
  __syncwarp();
  wait_for_previous_kernel();
  let_next_kernel_start();

  int earlier = 0;
  for_each_choice(job.choices, warp, [&](int /*choice*/, int expert) {
    const int own = expert - first_expert;
    earlier += expert >= 0 && own < 0;
    if (0 <= own && own < kWarpSize) atomicAdd(&counts[warp][own], 1);
  });
  earlier = warp_sum(earlier);
  if (lane == 0) earlier_counts[warp] = earlier;
  __syncthreads();

  int rows_from_here = 0;  // this lane's expert's, in this stretch and later ones
  int rows = 0;
  for (int stretch = 0; stretch < kWarps; ++stretch) {
    rows += counts[stretch][lane];
    if (stretch >= warp) rows_from_here += counts[stretch][lane];
  }
  const int end_row = warp_sum(earlier_counts[lane]) + WarpLanes::running_sum(rows);
  if (warp == 0 && first_expert + lane < job.choices.experts)
    job.offsets[first_expert + lane] = end_row;

  int next_row = end_row - rows_from_here;
  for_each_choice(job.choices, warp, [&](int choice, int expert) {
    const int own = expert - first_expert;
    const unsigned arrivals = lanes_naming_mine(own);
    const unsigned ahead = __shfl_sync(kAllLanes, arrivals, own) & ((1U << lane) - 1);
    const int row = __shfl_sync(kAllLanes, next_row, own) + __popc(ahead);
    next_row += __popc(arrivals);
    if (0 <= own && own < kWarpSize) job.rows[choice] = row;
    if (expert < 0 && first_expert == 0 && choice < job.choices.count()) job.rows[choice] = -1;
  });
}

}  // namespace

const void* sort_choices_entry() { return reinterpret_cast<const void*>(sort_choices_kernel); }

}  // namespace octile::detail
