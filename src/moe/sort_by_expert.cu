// A stable counting sort of many choices by expert.
//
// A cluster reads all the choices, and places those of its own experts, so clusters need not talk.
// Each of its warps takes a stretch of the choices and counts them in buckets. A choice's row is
// then the size of all earlier buckets, plus what came into its own bucket before it.
#include <cooperative_groups.h>

#include "moe/kernels.h"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kWarps = SortGrid::kThreads / kWarpSize;
static_assert(kWarps == kWarpSize, "a lane reads each warp's total");

/// Bucket 0 holds the experts of earlier clusters, and then each of ours has one.
constexpr int kBuckets = 1 + SortGrid::kExpertsPerCluster;
constexpr int kDropped = -1;

struct Counts {
  int by_warp[kWarps][kBuckets];
  int by_cta[kBuckets];
  int first_rows[kBuckets];  // of this CTA's choices
  int warp_totals[kWarps];
  int end_row;  // of this cluster's experts
};

OCTILE_DEVICE int first_expert() { return cluster_index() * SortGrid::kExpertsPerCluster; }

/// Calls `visit(choice, bucket)` on all lanes, for the choices of this warp's stretch in order.
template <class Visit>
OCTILE_DEVICE void for_each_choice(const TopkIds& topk, Visit visit) {
  constexpr int kBatch = 4;  // loads in flight
  const int warps = static_cast<int>(cooperative_groups::this_cluster().num_blocks()) * kWarps;
  const int stretch = round_up(ceil_div(topk.count(), warps), kWarpSize);
  const int begin = (cluster_rank() * kWarps + warp_index()) * stretch;
  for (int first = 0; first < stretch; first += kBatch * kWarpSize) {
    const int choice = begin + first + lane_index();
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) experts[i] = topk.expert(choice + i * kWarpSize);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarpSize >= stretch) break;
      visit(choice + i * kWarpSize,
            experts[i] < 0 ? kDropped : greater(experts[i] - first_expert() + 1, 0));
    }
  }
}

/// Leaves each warp with the count of the warps before it. A thread does this for each bucket.
OCTILE_DEVICE void add_up_warps(Counts& counts, int bucket) {
  int total = 0;
#pragma unroll
  for (auto& warp_counts : counts.by_warp) {
    const int count = warp_counts[bucket];
    warp_counts[bucket] = total;
    total += count;
  }
  counts.by_cta[bucket] = total;
}

/// Finds where each bucket starts for this CTA, and writes where it ends. For all threads.
OCTILE_DEVICE void place_buckets(const Sorting& job, Counts& counts, int bucket) {
  const auto cluster = cooperative_groups::this_cluster();
  int size = 0;
  int from_here = 0;  // in this CTA and later ones
#pragma unroll
  for (int rank = 0; rank < kMaxClusterSize; ++rank) {
    const bool exists = bucket < kBuckets && rank < static_cast<int>(cluster.num_blocks());
    const int count = exists ? cluster.map_shared_rank(counts.by_cta, rank)[bucket] : 0;
    size += count;
    if (rank >= cluster_rank()) from_here += count;
  }
  const int warp = warp_index();
  const int end_in_warp = WarpLanes::running_sum(size);
  if (lane_index() == kWarpSize - 1) counts.warp_totals[warp] = end_in_warp;
  __syncthreads();
  const int end =
      end_in_warp + warp_sum(lane_index() < warp ? counts.warp_totals[lane_index()] : 0);
  if (bucket == 0 || bucket >= kBuckets) return;
  counts.first_rows[bucket] = end - from_here;
  if (bucket == kBuckets - 1) counts.end_row = end;
  const int expert = first_expert() + bucket - 1;
  if (cluster_rank() == 0 && expert < job.topk.experts) job.offsets[expert] = end;
}

OCTILE_DEVICE void place_choices(const Sorting& job, const Counts& counts, int* passed) {
  // The last cluster knows where the rows in use end.
  const bool marks_unused = job.tokens != nullptr && cluster_index() == cluster_count() - 1;
  for_each_choice(job.topk, [&](int choice, int bucket) {
    const bool is_ours = 0 < bucket && bucket < kBuckets;
    const unsigned alike = __match_any_sync(kAllLanes, bucket);
    const int ahead = __popc(alike & ((1U << lane_index()) - 1));
    if (is_ours) {
      const int row = counts.first_rows[bucket] + passed[bucket] + ahead;
      job.rows[choice] = row;
      if (job.tokens != nullptr) job.tokens[row] = choice / job.topk.top_k;
    }
    if (marks_unused && counts.end_row <= choice && choice < job.topk.count())
      job.tokens[choice] = -1;
    __syncwarp();
    if (is_ours && ahead == 0) passed[bucket] += __popc(alike);
    __syncwarp();
    if (bucket == kDropped && cluster_index() == 0 && choice < job.topk.count()) {
      job.rows[choice] = -1;
    }
  });
}

__global__ void __launch_bounds__(SortGrid::kThreads, 1)
    sort_by_expert_kernel(const __grid_constant__ Sorting job, bool pdl) {
  __shared__ Counts counts;
  int* warp_counts = counts.by_warp[warp_index()];
  const int own_bucket = static_cast<int>(threadIdx.x);
  for (int bucket = lane_index(); bucket < kBuckets; bucket += kWarpSize) warp_counts[bucket] = 0;
  __syncwarp();
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);

  for_each_choice(job.topk, [&](int /*choice*/, int bucket) {
    if (bucket != kDropped && bucket < kBuckets) atomicAdd(&warp_counts[bucket], 1);
  });
  __syncthreads();
  if (own_bucket < kBuckets) add_up_warps(counts, own_bucket);
  cooperative_groups::this_cluster().sync();
  place_buckets(job, counts, own_bucket);
  __syncthreads();
  cluster_arrive();
  place_choices(job, counts, warp_counts);
  __syncwarp();
  cluster_wait();  // until no CTA still reads our counts
}

}  // namespace

const Kernel<Sorting> kSortByExpertKernel = register_kernel(sort_by_expert_kernel);

}  // namespace octile::detail
