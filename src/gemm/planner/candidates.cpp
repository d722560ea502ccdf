#include "gemm/planner/candidates.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "gemm/plan/legality.h"
#include "gemm/planner/cost_model.h"

namespace octile::detail {
namespace {

constexpr std::array kSharingClusters =
    std::to_array<ClusterShape>({{2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}});

constexpr std::array kOutputBuffers{OutputBuffer::kOneSlot, OutputBuffer::kWholeTile,
                                    OutputBuffer::kInStages, OutputBuffer::kForFeeder};

/// `jobs` is the most that there can be, if that is known.
int choose_clusters(std::optional<int> jobs, const PlanRequest& request, int capacity) {
  if (!jobs) return capacity;
  if (request.has_few_rows || *jobs <= capacity) return std::min(*jobs, capacity);
  // The fewest clusters that finish in as few rounds.
  return ceil_div(*jobs, ceil_div(*jobs, capacity));
}

/// Gives the plan the stages that fit in one of an SM's `shares`, which may be too few.
void fill_with_stages(Plan& plan, const PlanRequest& request, int shares) {
  plan.stages = 0;
  const int other_bytes = plan.shared().total_bytes;
  const auto stages_that_fit = [&](int ctas) {
    return (Hardware::shared_bytes_per_cta(ctas) - other_bytes) / kStageBytes[plan.kernel];
  };
  plan.stages = std::min(stages_that_fit(shares), kMaxStages);
  // With fetch_ahead, L2 fetches K blocks in pairs. An even number of stages lets the loader ask
  // for the second of a pair right after the first, before L2 can evict it.
  if (plan.fetch_ahead && plan.streaming_rows > 0 && plan.stages > 3) plan.stages &= ~1;
  if (has_one_round(plan, request)) {
    const int k_blocks = ceil_div(request.k_blocks, plan.cluster.k_splits);
    // Stages beyond the K blocks serve only to keep a further CTA off the SM.
    const int excluding = shares < plan.shape().ctas_per_sm ? stages_that_fit(shares + 1) + 1 : 0;
    plan.stages = std::min(plan.stages, std::max({k_blocks, least_stages(plan), excluding}));
  }
}

/// The band that makes the jobs in flight cover a square, which reads the least from memory.
int choose_band(const Plan& plan, const PlanRequest& request) {
  const TileShape tile = plan.shape().tile();
  const double aspect =
      1.0 * plan.shape().weight_rows() * plan.cluster.cols / (tile.rows * plan.cluster.rows);
  const int ideal = std::max(1, static_cast<int>(std::lround(std::sqrt(plan.clusters * aspect))));
  const int job_rows = plan.tiling().job_rows(request.extent());
  return job_rows <= ideal ? ideal : ceil_div(job_rows, ceil_div(job_rows, ideal + ideal / 4));
}

/// Weights that are read once should leave L2 first, so that tokens and output can stay. Where
/// those would fill it anyway, weights that were fetched ahead would only be gone before their use.
int choose_streaming_rows(const Plan& plan, const PlanRequest& request) {
  constexpr int64_t kKeptBytes = 20 << 20;
  const Tiling tiling = plan.tiling();
  if (tiling.job_rows(request.extent()) > 1 && !has_one_round(plan, request)) return 0;
  // In a layer that gathers, L2 also holds the experts' outputs, which are twice the tokens' size.
  const int64_t row_bytes = int64_t{request.k_blocks} * kStageRowBytes * (request.gathers ? 2 : 1) +
                            int64_t{request.cols} * request.output_bytes;
  const int64_t rows = kKeptBytes / (request.groups * row_bytes);
  if (!request.has_unequal_rows()) return rows >= request.rows ? tiling.tile.rows : 0;
  return static_cast<int>(std::min<int64_t>(rows / plan.cluster.rows, tiling.tile.rows));
}

/// About what memory delivers between one kernel's last load and the next one's first. That is more
/// where the routing has to be read.
int choose_prefetch_blocks(const Plan& plan, const PlanRequest& request) {
  const int cta_bytes = plan.shape().weight_rows() * kStageRowBytes;
  if (request.grouping == Grouping::kUniform)
    return std::clamp(static_cast<int>(6.3e6 / weight_bytes_per_block(plan, request)), 1, 16);
  const int bytes = request.has_unequal_rows() ? 8 << 20 : 4 << 20;
  return std::clamp(bytes / (plan.clusters * plan.cluster.size() * cta_bytes), 1, 8);
}

void tune_memory_traffic(Plan& plan, const PlanRequest& request) {
  plan.band = choose_band(plan, request);
  plan.streaming_rows = choose_streaming_rows(plan, request);
  // Fetching ahead pays only once the stream is long enough to make up for its slower start.
  plan.fetch_ahead =
      request.weight_bytes() > (request.rows <= 64 ? 48 << 20 : 24 << 20) || request.rows > 256;
  plan.prefetch_blocks = choose_prefetch_blocks(plan, request);
}

/// Whether each CTA has an SM to itself, and leaves room on it for one of the next kernel's.
bool leaves_room(const Plan& plan, const PlanRequest& request) {
  return plan.clusters * plan.cluster.size() <= request.hardware.sms && ctas_that_fit(plan) > 1;
}

/// Where every SM has room for the next kernel, it should be there before any CTA leaves, or two of
/// its CTAs may land on one SM. But an early start takes bandwidth from this kernel, which costs
/// more if that is short or bound by memory.
int choose_handover(const Plan& plan, const PlanRequest& request) {
  const bool is_long = request.rows > 64 && request.k_blocks >= 32 && plan.cluster.k_splits == 1;
  return leaves_room(plan, request) && is_long && has_one_round(plan, request) ? 8 : 6;
}

/// Whether the buffer is worth trying for CTAs that have several tiles.
bool suits_rounds(OutputBuffer buffer, const Plan& plan, const PlanRequest& request) {
  // Over fewer K blocks than this, the feeder may not keep up with both of its tasks.
  constexpr int kFeederBlocks = 8;
  const bool suits_feeder = plan.shape().feeder_can_store() && request.output_bytes <= 2;
  switch (buffer) {
    case OutputBuffer::kOneSlot: return true;
    case OutputBuffer::kForFeeder: return suits_feeder;
    case OutputBuffer::kWholeTile:
      return plan.shape().slots_per_tile() > 1 &&
             (!suits_feeder || request.k_blocks < kFeederBlocks);
    default: return false;
  }
}

/// A split's inboxes may leave a part of an SM too few stages to hide the latency of a long K.
bool is_starved(const Plan& plan, const PlanRequest& request) {
  const int splits = plan.cluster.k_splits;
  return splits > 1 && plan.stages < 4 && request.k_blocks > 16 * splits;
}

/// Over several long tiles, or one very long one, CTAs drift apart, and the next kernel's pair up
/// on the SMs that are free first. Those then end later still, so a long run of such kernels
/// settles at up to 1.5 times the time. The sweeps' runs are too short to show it.
bool invites_crowding(const Plan& plan, const PlanRequest& request) {
  constexpr int kMostBlocks = 24;
  if (request.grouping != Grouping::kUniform) return false;
  const int64_t rounds = ceil_div(most_jobs(plan, request), plan.clusters);
  if (leaves_room(plan, request)) return rounds > 1 && rounds * request.k_blocks > kMostBlocks;
  const int ctas_per_sm = ceil_div(plan.clusters * plan.cluster.size(), request.hardware.sms);
  return ctas_that_fit(plan) > ctas_per_sm &&
         request.k_blocks > 2 * kMostBlocks * plan.cluster.k_splits;
}

void add_candidates(std::vector<Plan>& plans, const PlanRequest& request, int kernel,
                    ClusterShape cluster) {
  const auto first = std::ssize(plans);
  Plan plan{.kernel = kernel, .cluster = cluster, .clusters = 0};
  const auto jobs =
      knows_most_jobs(request) ? std::optional(most_jobs(plan, request)) : std::nullopt;
  // An SM is divided into `shares`. Taking only some leaves room for the next kernel to start.
  for (int shares = 1; shares <= kKernels[kernel].ctas_per_sm; ++shares) {
    for (const int taken : {shares / 2, shares}) {
      const int capacity = cluster_capacity(request, cluster.size(), taken);
      const bool is_one_round = jobs && *jobs <= capacity;
      if (capacity == 0 || (cluster.k_splits > 1 && !is_one_round)) continue;
      const int clusters = choose_clusters(jobs, request, capacity);
      if (std::exchange(plan.clusters, clusters) != clusters) tune_memory_traffic(plan, request);
      for (const OutputBuffer buffer : kOutputBuffers) {
        if (is_one_round ? buffer != OutputBuffer::kInStages : !suits_rounds(buffer, plan, request))
          continue;
        plan.output_buffer = buffer;
        fill_with_stages(plan, request, shares);
        if (shares > 1 && (is_starved(plan, request) || invites_crowding(plan, request))) continue;
        plan.handover_blocks = choose_handover(plan, request);
        if (std::find(plans.begin() + first, plans.end(), plan) == plans.end() &&
            is_legal(plan, request)) {
          plans.push_back(plan);
        }
      }
      if (is_one_round) break;  // more of the SM would give the same plan
    }
  }
}

/// How many ways K can be split while all tiles still run at once.
int most_splits(int kernel, const PlanRequest& request) {
  const KernelShape& shape = kKernels[kernel];
  if (!shape.can_split_k() || !knows_most_jobs(request) || request.batch_invariant) return 1;
  const int tiles = std::max(1, most_jobs({.kernel = kernel}, request));
  const int room = request.hardware.sms * shape.ctas_per_sm / tiles;
  return std::clamp(std::min(room, request.k_blocks), 1, kMaxClusterSize);
}

}  // namespace

std::vector<Plan> unshared_plans(const PlanRequest& request) {
  std::vector<Plan> plans;
  plans.reserve(4 * kPlainKernels.size());
  for (int kernel = 0; kernel < kKernelCount; ++kernel) {
    if (!kernel_serves(kKernels[kernel], request)) continue;
    for (int splits = 1, most = most_splits(kernel, request); splits <= most; ++splits) {
      add_candidates(plans, request, kernel, {.k_splits = splits});
    }
  }
  return plans;
}

std::vector<Plan> sharing_plans(const PlanRequest& request, int kernel, int k_splits) {
  const TileShape tile = kKernels[kernel].tile();
  std::vector<Plan> plans;
  for (ClusterShape cluster : kSharingClusters) {
    cluster.k_splits = k_splits;
    const bool is_mostly_busy =
        request.rows > cluster.rows / 2 * tile.rows && request.cols > cluster.cols / 2 * tile.cols;
    if (is_mostly_busy && cluster.size() <= kMaxClusterSize && divides_operands(cluster, tile)) {
      add_candidates(plans, request, kernel, cluster);
    }
  }
  return plans;
}

Plan with_own_sms(Plan plan, const PlanRequest& request) {
  constexpr int kLeastBlocks = 12;
  const bool is_exposed = request.grouping == Grouping::kUniform && leaves_room(plan, request) &&
                          has_one_round(plan, request) &&
                          request.k_blocks >= kLeastBlocks * plan.cluster.k_splits;
  if (!is_exposed) return plan;
  const Estimate estimate(plan, request);
  if (estimate.chain_us < 0.8 * estimate.memory_us) return plan;
  while (ctas_that_fit(plan) > 1) ++plan.stages;
  return plan;
}

}  // namespace octile::detail
