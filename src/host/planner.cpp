#include "host/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/map_geometry.h"
#include "host/bounded_cache.h"
#include "host/correction.h"
#include "host/cost_model.h"
#include "host/fields.h"
#include "host/tuning.h"
#include "octile/error.h"

namespace octile::detail {
namespace {

bool knows_most_jobs(const PlanRequest& request) {
  return request.grouping == Grouping::kUniform || request.has_few_rows;
}

int most_jobs(const Plan& plan, const PlanRequest& request) {
  Extent extent = request.extent();
  if (request.has_few_rows) extent.rows = PlanRequest::kFewRows;
  return request.groups * plan.tiling().jobs(extent);
}

bool suits_scales(const KernelShape& shape, const PlanRequest& request) {
  switch (shape.layout) {
    case Layout::kPerBlock: return !request.per_row_weight_scales;
    case Layout::kPerRow: return request.per_row_weight_scales;
    case Layout::kOuter: return request.per_row_weight_scales && !request.batch_invariant;
    default: return true;
  }
}

bool kernel_serves(const KernelShape& shape, const PlanRequest& request) {
  return shape.is_list == (request.grouping == Grouping::kList) &&
         shape.operands == request.operands && shape.epilogue == request.epilogue &&
         suits_scales(shape, request);
}

constexpr std::array kSharingClusters =
    std::to_array<ClusterShape>({{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}});

constexpr std::array kOutputBuffers{OutputBuffer::kOneSlot, OutputBuffer::kWholeTile,
                                    OutputBuffer::kInStages, OutputBuffer::kForFeeder};

/// Each CTA's part of a shared operand must start where the swizzle pattern does.
bool divides_operands(const ClusterShape& cluster, const TileShape& tile) {
  return tile.rows % (cluster.cols * kSwizzleRows) == 0 &&
         tile.cols % (cluster.rows * kSwizzleRows) == 0;
}

/// How many clusters run at once when each SM holds `ctas_per_sm` of their CTAs.
int cluster_capacity(const PlanRequest& request, int cluster_size, int ctas_per_sm) {
  const int capacity = request.hardware.clusters[cluster_size] * ctas_per_sm;
  return request.limits_sms() ? std::min(capacity, request.num_sms / cluster_size) : capacity;
}

int choose_clusters(const Plan& plan, const PlanRequest& request, int capacity) {
  if (!knows_most_jobs(request)) return capacity;
  const int jobs = most_jobs(plan, request);
  if (request.has_few_rows) return std::min(jobs, capacity);
  // The fewest clusters that finish in as few rounds.
  return ceil_div(jobs, ceil_div(jobs, capacity));
}

/// Whether it is certain that no CTA gets a second tile.
bool has_one_round(const Plan& plan, const PlanRequest& request) {
  return knows_most_jobs(request) && plan.clusters >= most_jobs(plan, request);
}

bool can_buffer_output(const Plan& plan, const PlanRequest& request) {
  switch (plan.output_buffer) {
    case OutputBuffer::kOneSlot:
    case OutputBuffer::kWholeTile: return true;
    case OutputBuffer::kInStages: return has_one_round(plan, request);
    // With split K, a CTA's slots hold only a part of its tile.
    case OutputBuffer::kForFeeder:
      return plan.shape().feeder_can_store() && plan.cluster.k_splits == 1;
    default: return false;
  }
}

int least_stages(const Plan& plan) {
  return plan.output_buffer == OutputBuffer::kInStages ? std::max(2, plan.shape().math_groups) : 2;
}

/// Gives the plan as many stages as it can use and `budget_bytes` hold, which may be too few.
void fill_with_stages(Plan& plan, const PlanRequest& request, int budget_bytes) {
  plan.stages = 0;
  plan.stages =
      std::min((budget_bytes - plan.shared().total_bytes) / kStageBytes[plan.kernel], kMaxStages);
  // With an even count, a block is asked for right after the one that it was fetched with.
  if (plan.fetch_ahead && plan.streaming_rows > 0 && plan.stages > 3) plan.stages &= ~1;
  if (has_one_round(plan, request)) {
    const int k_blocks = ceil_div(request.k_blocks, plan.cluster.k_splits);
    plan.stages = std::min(plan.stages, std::max(k_blocks, least_stages(plan)));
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
  const int64_t row_bytes =
      int64_t{request.k_blocks} * kStageRowBytes + int64_t{request.cols} * request.output_bytes;
  const int64_t rows = kKeptBytes / (request.groups * row_bytes);
  if (!request.has_unequal_rows()) return rows >= request.rows ? tiling.tile.rows : 0;
  return static_cast<int>(std::min<int64_t>(rows / plan.cluster.rows, tiling.tile.rows));
}

/// About what memory delivers between one kernel's last load and the next one's first. That is more
/// where the routing has to be read, or where weights are nearly all that memory has to move.
int64_t prefetch_bytes(const PlanRequest& request) {
  constexpr int64_t kLeast = 4 << 20;
  constexpr int64_t kMost = 8 << 20;
  if (request.has_unequal_rows()) return kMost;
  return std::clamp(request.weight_bytes() / std::max(3, request.rows / 16), kLeast, kMost);
}

void tune_memory_traffic(Plan& plan, const PlanRequest& request) {
  const int grid_block_bytes =
      plan.clusters * plan.cluster.size() * plan.shape().weight_rows() * kStageRowBytes;
  plan.band = choose_band(plan, request);
  plan.streaming_rows = choose_streaming_rows(plan, request);
  // Fetching ahead pays only once the stream is long enough to make up for its slower start.
  plan.fetch_ahead =
      request.weight_bytes() > (request.rows <= 64 ? 48 << 20 : 24 << 20) || request.rows > 256;
  plan.prefetch_blocks =
      std::clamp(static_cast<int>(prefetch_bytes(request)) / grid_block_bytes, 1, 8);
}

/// Whether each CTA has an SM to itself, and leaves room on it for one of the next kernel's.
bool leaves_room(const Plan& plan, const PlanRequest& request) {
  return plan.clusters * plan.cluster.size() <= request.hardware.sms &&
         Hardware::ctas_that_fit(plan) > 1;
}

/// Where every SM has room for the next kernel, it should be there before any CTA leaves, or two of
/// its CTAs may land on one SM. But an early start takes bandwidth from this kernel, which costs
/// more if that is short or bound by memory.
int choose_handover(const Plan& plan, const PlanRequest& request) {
  const bool is_long = request.rows > 64 && request.k_blocks >= 32 && plan.cluster.k_splits == 1;
  return leaves_room(plan, request) && is_long && has_one_round(plan, request) ? 8 : 4;
}

bool is_worth_trying(OutputBuffer buffer, const Plan& plan, const PlanRequest& request) {
  // Over fewer K blocks than this, the feeder may not keep up with both of its tasks.
  constexpr int kFeederBlocks = 8;
  if (has_one_round(plan, request)) return buffer == OutputBuffer::kInStages;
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

/// Over several long tiles, CTAs drift apart, and the next kernel's pair up on the SMs that are
/// free first. Those then end later still, so a long run of such kernels settles at up to 1.5 times
/// the time. The sweeps' runs are too short to show it.
bool invites_crowding(const Plan& plan, const PlanRequest& request) {
  constexpr int kMostBlocks = 24;
  if (request.grouping != Grouping::kUniform || !leaves_room(plan, request)) return false;
  const int64_t rounds = ceil_div(most_jobs(plan, request), plan.clusters);
  return rounds > 1 && rounds * request.k_blocks > kMostBlocks;
}

struct AnalyzedPlan {
  Plan plan;
  Analysis analysis;
};

void add_candidates(std::vector<AnalyzedPlan>& plans, const PlanRequest& request, int kernel,
                    ClusterShape cluster) {
  const auto first = std::ssize(plans);
  // An SM is divided into `shares`. Taking only some leaves room for the next kernel to start.
  for (int shares = 1; shares <= kKernels[kernel].ctas_per_sm; ++shares) {
    for (const int taken : {shares, shares / 2}) {
      const int capacity = cluster_capacity(request, cluster.size(), taken);
      if (capacity == 0) continue;
      Plan plan{.kernel = kernel, .cluster = cluster};
      plan.clusters = choose_clusters(plan, request, capacity);
      tune_memory_traffic(plan, request);
      for (const OutputBuffer buffer : kOutputBuffers) {
        if (!is_worth_trying(buffer, plan, request)) continue;
        plan.output_buffer = buffer;
        fill_with_stages(plan, request, Hardware::shared_bytes_per_cta(shares));
        if (shares > 1 && (is_starved(plan, request) || invites_crowding(plan, request))) continue;
        plan.handover_blocks = choose_handover(plan, request);
        const auto is_same = [&](const AnalyzedPlan& other) { return other.plan == plan; };
        if (is_legal(plan, request) && std::none_of(plans.begin() + first, plans.end(), is_same)) {
          plans.push_back({plan, analyze(plan, request)});
        }
      }
    }
  }
}

/// Corrects only the plans that the rough model puts near the front. That saves time, and bounds
/// the harm that the correction can do on a product unlike any that it was fitted to.
std::vector<Candidate> ranked(const std::vector<AnalyzedPlan>& plans) {
  constexpr double kNearness = 1.3;
  double least_us = HUGE_VAL;
  for (const auto& [plan, analysis] : plans) least_us = std::min(least_us, analysis.rough_us);
  std::vector<Candidate> candidates;
  candidates.reserve(plans.size());
  for (const auto& [plan, analysis] : plans) {
    const bool is_near = analysis.rough_us <= kNearness * least_us;
    const double factor = is_near ? correction(analysis.traits) : kGreatestCorrection;
    candidates.push_back({plan, analysis.rough_us * factor});
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::estimated_us);
  return candidates;
}

int row_alignment(const Problem& problem) {
  const Matrix& weights = problem.weights;
  if (!tma_can_address(weights, problem.weight_rows())) return kStageRowBytes;  // once repacked
  return static_cast<int>(
      std::gcd(weights.row_stride * element_bytes(weights.dtype), kStageRowBytes));
}

struct RequestHash {
  size_t operator()(const PlanRequest& request) const {
    size_t hash = 0;
    std::apply([&](auto... field) { ((hash = hash * 1000003 + static_cast<int>(field)), ...); },
               request_fields(request));
    return hash;
  }
};

}  // namespace

PlanRequest request_for(const Problem& problem, const Hardware& hardware,
                        const ExecutionOptions& options) {
  const Output& output = problem.output;
  // So that a part of a GPU neither takes nor replaces the plans that were tuned on all of it.
  const bool fills_part = hardware.is_partial && options.num_sms == 0;
  return {.hardware = hardware,
          .rows = problem.m,
          .cols = problem.n,
          .k_blocks = problem.extent().k_blocks,
          .operands = problem.tokens.dtype,
          .output_bytes = element_bytes(output.values.dtype) * (output.accumulate ? 2 : 1),
          .per_row_weight_scales = problem.weight_scales.differ_within_block(),
          .batch_invariant = options.batch_invariant,
          .num_sms = fills_part ? hardware.sms : options.num_sms,
          .epilogue = problem.epilogue,
          .row_alignment = row_alignment(problem)};
}

std::vector<Candidate> candidate_plans(const PlanRequest& request) {
  std::vector<AnalyzedPlan> plans;
  for (int kernel = 0; kernel < kKernelCount; ++kernel) {
    if (!kernel_serves(kKernels[kernel], request)) continue;
    const TileShape tile = kKernels[kernel].tile();
    const bool can_split =
        kKernels[kernel].can_split_k() && knows_most_jobs(request) && !request.batch_invariant;
    for (ClusterShape cluster : kSharingClusters) {
      // More than half of a cluster must have work.
      if (request.rows <= cluster.rows / 2 * tile.rows) continue;
      if (request.cols <= cluster.cols / 2 * tile.cols) continue;
      if (!divides_operands(cluster, tile)) continue;
      const int most_splits =
          can_split ? std::clamp(request.k_blocks, 1, kMaxClusterSize / cluster.sharers()) : 1;
      for (; cluster.k_splits <= most_splits; ++cluster.k_splits) {
        add_candidates(plans, request, kernel, cluster);
      }
    }
  }
  return ranked(plans);
}

bool is_legal(const Plan& plan, const PlanRequest& request) {
  const auto within = [](int value, int low, int high) { return low <= value && value <= high; };
  const auto is_side = [](int ctas) { return ctas == 1 || ctas == 2 || ctas == 4; };
  const ClusterShape& cluster = plan.cluster;
  const bool well_formed = within(plan.kernel, 0, kKernelCount - 1) && is_side(cluster.rows) &&
                           is_side(cluster.cols) &&
                           within(cluster.k_splits, 1, kMaxClusterSize / cluster.sharers()) &&
                           within(plan.clusters, 1, 1 << 16) && plan.band >= 1 &&
                           plan.prefetch_blocks >= 0 && plan.handover_blocks >= 0;
  if (!well_formed || !kernel_serves(plan.shape(), request)) return false;
  if (request.hardware.clusters[cluster.size()] == 0) return false;
  if (!divides_operands(cluster, plan.shape().tile())) return false;
  if (!within(plan.stages, least_stages(plan), kMaxStages)) return false;
  if (!can_buffer_output(plan, request)) return false;
  if (plan.shared().total_bytes > Hardware::shared_bytes_per_cta(1)) return false;
  if (request.limits_sms() && plan.clusters * cluster.size() > request.num_sms) return false;
  return cluster.k_splits == 1 ||
         (plan.shape().can_split_k() && !request.batch_invariant && has_one_round(plan, request));
}

Choice choose(const PlanRequest& request) {
  PlanProbe& probe = plan_probe();
  probe.last_request = request;
  if (probe.forced) {
    if (!is_legal(*probe.forced, request)) {
      throw InvalidArgument("the forced plan is not legal for this problem");
    }
    return probe.last_choice = {*probe.forced, probe.forced_kernel};
  }

  // Room for a model's few shapes at every token count of a long prefill, in about 25 MB.
  thread_local BoundedCache<PlanRequest, Choice, RequestHash> cache(1 << 17);
  thread_local int cache_epoch = 0;
  if (const int epoch = tuning_epoch.load(std::memory_order_relaxed); epoch != cache_epoch) {
    cache.clear();
    cache_epoch = epoch;
  }
  return probe.last_choice = cache.get(request, [&] {
    const std::optional<Choice> tuned = tuned_choice(request);
    return tuned ? *tuned : Choice{candidate_plans(request).front().plan};
  });
}

PlanProbe& plan_probe() {
  thread_local PlanProbe probe;
  return probe;
}

}  // namespace octile::detail
