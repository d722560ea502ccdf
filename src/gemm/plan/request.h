// What the planner is asked, and what it answers.
#pragma once

#include <span>

#include "gemm/core/plan.h"
#include "gemm/core/product.h"
#include "octile/gemm.h"
#include "runtime/hardware.h"

namespace octile::detail {

/// Which rows of the weights a kernel may take to share a scale. Tuning tables store these numbers.
enum class WeightScales : int {
  kPerBlock,
  kPerRow,
  kInShortRuns,  // in blocks, where up's first row is not a multiple of kLongScaleRun
};

WeightScales weight_scales_of(const Problem& problem, int up_scale_row);

/// Everything that a plan depends on.
struct PlanRequest {
  Hardware hardware;
  Grouping grouping = Grouping::kUniform;
  int groups = 1;
  /// A group's extent. Where it is not known on the host, a typical group's.
  int rows = 0;
  int cols = 0;
  int k_blocks = 0;
  DType operands = DType::kFloat8E4M3;
  int output_bytes = 2;  // moved for each element
  WeightScales weight_scales = WeightScales::kPerBlock;
  bool batch_invariant = false;
  int num_sms = 0;
  EpilogueKind epilogue = EpilogueKind::kPlain;
  /// Whether routed groups are sure to be no more than `groups`, of at most kFewRows rows each.
  bool has_few_rows = false;
  /// The bytes, up to 128, that divide the weights' row stride. With fewer, rows straddle L2's
  /// lines.
  int row_alignment = kStageRowBytes;
  /// It only rules plans out, so tuning tables do not record it.
  bool gathers = false;

  static constexpr int kFewRows = kSlabRows;

  [[nodiscard]] Extent extent() const { return {rows, cols, k_blocks}; }
  [[nodiscard]] int weight_rows() const { return parts_of(epilogue) * cols; }
  [[nodiscard]] int64_t weight_bytes() const {
    return int64_t{groups} * weight_rows() * k_blocks * kStageRowBytes;
  }
  [[nodiscard]] bool is_single_matrix() const {
    return grouping == Grouping::kUniform && groups == 1;
  }
  [[nodiscard]] bool has_unequal_rows() const {
    return grouping == Grouping::kOffsets || grouping == Grouping::kCounts ||
           grouping == Grouping::kRuns;
  }
  /// Over so long a K, a CTA with a lower tile than its neighbour's gets so far ahead that their
  /// weights leave L2 in between. Smaller groups take one tile each, and larger ones even out.
  [[nodiscard]] bool sorts_groups() const {
    return has_unequal_rows() && k_blocks >= 48 && 7 * kSlabRows / 4 < rows &&
           rows <= 8 * kSlabRows;
  }
  /// An output that cannot stay in L2 should not push out operands that CTAs have yet to read.
  [[nodiscard]] bool streams_output() const {
    return 1.0 * groups * rows * cols * output_bytes > (64 << 20);
  }
  /// Whether the tokens lie along K. Only weight gradients have a scale for each weight row.
  [[nodiscard]] bool is_wgrad() const {
    return grouping == Grouping::kKOffsets ||
           (grouping == Grouping::kUniform && weight_scales == WeightScales::kPerRow &&
            epilogue == EpilogueKind::kPlain);
  }
  /// The share of a stage's rows that lie in two lines of L2.
  [[nodiscard]] double straddling_rows() const { return 1 - 1.0 * row_alignment / kStageRowBytes; }
  [[nodiscard]] bool limits_sms() const { return num_sms > 0 && num_sms < hardware.sms; }
  friend bool operator==(const PlanRequest&, const PlanRequest&) = default;
};

PlanRequest request_for(const Product& product, const Hardware& hardware,
                        const ExecutionOptions& options);
/// For a list, which is planned as so many typical problems as make up the same work.
PlanRequest request_for(std::span<const Problem> problems, const Hardware& hardware,
                        const ExecutionOptions& options);

/// The groups, with the scheduler's settings for this plan.
Groups scheduled(Groups groups, const PlanRequest& request, const Plan& plan);

struct SelectedPlan {
  Plan plan;
  /// A kernel that was compiled for this plan and these sizes, to launch in place of the plan's.
  const void* specialized = nullptr;
};

}  // namespace octile::detail
