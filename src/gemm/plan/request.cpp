#include "gemm/plan/request.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "sm90/tensor_map.h"

namespace octile::detail {
namespace {

int row_alignment(const Problem& problem) {
  const Matrix& weights = problem.weights;
  if (!tma_can_address(weights, problem.weight_rows())) return kStageRowBytes;  // once repacked
  return static_cast<int>(
      std::gcd(weights.row_stride * element_bytes(weights.dtype), kStageRowBytes));
}

PlanRequest single_group_request(const Problem& problem, const Hardware& hardware,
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
          .batch_invariant = options.batch_invariant,
          .num_sms = fills_part ? hardware.sms : options.num_sms,
          .epilogue = problem.epilogue,
          .row_alignment = row_alignment(problem),
          .gathers = problem.gather.is_used()};
}

}  // namespace

WeightScales weight_scales_of(const Problem& problem, int up_scale_row) {
  const Scales& scales = problem.weight_scales;
  if (scales.differ_within_block()) return WeightScales::kPerRow;
  if (scales.values.row_stride == 0 || up_scale_row % kLongScaleRun == 0)
    return WeightScales::kPerBlock;
  return up_scale_row % kShortScaleRun == 0 ? WeightScales::kInShortRuns : WeightScales::kPerRow;
}

PlanRequest request_for(const Product& product, const Hardware& hardware,
                        const ExecutionOptions& options) {
  const Groups& groups = product.groups;
  PlanRequest request = single_group_request(product.problem, hardware, options);
  request.grouping = groups.grouping;
  request.groups = std::max(groups.count, 1);
  request.has_few_rows =
      (groups.grouping == Grouping::kOffsets || groups.grouping == Grouping::kCounts) &&
      product.problem.m <= PlanRequest::kFewRows;
  request.weight_scales = weight_scales_of(product.problem, product.activation.up_scale_row);
  if (groups.grouping == Grouping::kKOffsets) {
    request.k_blocks = ceil_div(request.k_blocks, groups.count);
  } else if (groups.grouping == Grouping::kOffsets || groups.grouping == Grouping::kRuns) {
    request.groups = std::min(request.groups, request.rows);
    request.rows = ceil_div(request.rows, request.groups);
    // Aligned groups end in half an alignment of padding, on average.
    const bool is_aligned = request.rows >= groups.alignment && product.expected_rows == 0;
    if (is_aligned) request.rows -= groups.alignment / 2;
  }
  if (product.expected_rows > 0) {
    // Packed groups cannot be larger on average than their share of the rows.
    request.rows = std::min(request.rows, product.expected_rows);
  }
  return request;
}

Groups scheduled(Groups groups, const PlanRequest& request, const Plan& plan) {
  // Counting the jobs holds up the second tile, unless the first is long or the groups are few.
  constexpr int kGroupsPerBlock = 8;
  groups.is_sorted = request.sorts_groups();
  groups.halves_last_round = request.has_unequal_rows() && plan.shape().can_halve_tiles() &&
                             plan.cluster.rows == 1 && plan.cluster.k_splits == 1 &&
                             plan.output_buffer != OutputBuffer::kInStages &&
                             groups.count <= kGroupsPerBlock * request.k_blocks;
  return groups;
}

PlanRequest request_for(std::span<const Problem> problems, const Hardware& hardware,
                        const ExecutionOptions& options) {
  PlanRequest request = single_group_request(problems.front(), hardware, options);
  double outputs = 0;
  double rows = 0;
  double cols = 0;
  double k_blocks = 0;
  for (const Problem& problem : problems) {
    const double weight = 1.0 * problem.m * problem.n + 1;
    outputs += weight;
    rows += weight * problem.m;
    cols += weight * problem.n;
    k_blocks += weight * problem.extent().k_blocks;
    if (problem.weight_scales.differ_within_block()) request.weight_scales = WeightScales::kPerRow;
  }
  const auto mean = [&](double total) {
    return std::max(1, static_cast<int>(std::lround(total / outputs)));
  };
  request.grouping = Grouping::kList;
  request.rows = mean(rows);
  request.cols = mean(cols);
  request.k_blocks = mean(k_blocks);
  request.groups = std::max(1, static_cast<int>(outputs / request.rows / request.cols));
  return request;
}

}  // namespace octile::detail
