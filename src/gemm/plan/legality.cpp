#include "gemm/plan/legality.h"

#include <algorithm>

#include "gemm/core/first_round.h"

namespace octile::detail {
namespace {

bool suits_scales(const KernelShape& shape, const PlanRequest& request) {
  const WeightScales scales = request.weight_scales;
  switch (shape.layout) {
    case Layout::kPerBlock:
      return scales ==
             (shape.has_short_scale_runs ? WeightScales::kInShortRuns : WeightScales::kPerBlock);
    case Layout::kPerRow: return scales == WeightScales::kPerRow;
    case Layout::kOuter: return scales == WeightScales::kPerRow && !request.batch_invariant;
    default: return true;
  }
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

}  // namespace

bool is_legal(const Plan& plan, const PlanRequest& request) {
  const auto within = [](int value, int low, int high) { return low <= value && value <= high; };
  const auto is_side = [](int ctas) { return ctas == 1 || ctas == 2 || ctas == 4; };
  const ClusterShape& cluster = plan.cluster;
  const bool well_formed = within(plan.kernel, 0, kKernelCount - 1) && is_side(cluster.rows) &&
                           is_side(cluster.cols) &&
                           within(cluster.k_splits, 1, kMaxClusterSize / cluster.sharers()) &&
                           within(plan.clusters, 1, kMaxClusters) && plan.band >= 1 &&
                           plan.prefetch_blocks >= 0 && plan.handover_blocks >= 0;
  if (!well_formed || !kernel_serves(plan.shape(), request)) return false;
  if (request.hardware.clusters[cluster.size()] == 0) return false;
  if (request.gathers && cluster.cols > 1) return false;  // only TMA can multicast
  if (!divides_operands(cluster, plan.shape().tile())) return false;
  if (!within(plan.stages, least_stages(plan), kMaxStages)) return false;
  if (!can_buffer_output(plan, request)) return false;
  if (plan.shared().total_bytes > Hardware::shared_bytes_per_cta(1)) return false;
  if (request.limits_sms() && plan.clusters * cluster.size() > request.num_sms) return false;
  return cluster.k_splits == 1 ||
         (plan.shape().can_split_k() && !request.batch_invariant && has_one_round(plan, request));
}

bool kernel_serves(const KernelShape& shape, const PlanRequest& request) {
  return !shape.quantizes_tokens && shape.is_list == (request.grouping == Grouping::kList) &&
         shape.operands == request.operands && shape.epilogue == request.epilogue &&
         suits_scales(shape, request) && (!request.gathers || shape.has_gathering_form());
}

bool divides_operands(const ClusterShape& cluster, const TileShape& tile) {
  return tile.rows % (cluster.cols * kSwizzleRows) == 0 &&
         tile.cols % (cluster.rows * kSwizzleRows) == 0;
}

int least_stages(const Plan& plan) {
  return plan.output_buffer == OutputBuffer::kInStages ? std::max(2, plan.shape().warpgroups) : 2;
}

int ctas_that_fit(const Plan& plan) {
  return std::min(plan.shape().ctas_per_sm, Hardware::ctas_that_fit(plan.shared().total_bytes));
}

int cluster_capacity(const PlanRequest& request, int cluster_size, int ctas_per_sm) {
  const int capacity = request.hardware.clusters[cluster_size] * ctas_per_sm;
  return request.limits_sms() ? std::min(capacity, request.num_sms / cluster_size) : capacity;
}

bool knows_most_jobs(const PlanRequest& request) {
  return request.grouping == Grouping::kUniform || request.has_few_rows;
}

int most_jobs(const Plan& plan, const PlanRequest& request) {
  Extent extent = request.extent();
  if (request.has_few_rows) extent.rows = PlanRequest::kFewRows;
  return request.groups * plan.tiling().jobs(extent);
}

bool has_one_round(const Plan& plan, const PlanRequest& request) {
  return knows_most_jobs(request) && plan.clusters >= most_jobs(plan, request);
}

bool takes_one_tile_form(const Plan& plan) {
  return plan.shape().has_one_tile_form() && plan.output_buffer == OutputBuffer::kInStages;
}

}  // namespace octile::detail
