// Lists the legal plans for a problem, scores them, and remembers the winner.
#pragma once

#include <optional>
#include <vector>

#include "core/plan.h"
#include "host/hardware.h"
#include "octile/gemm.h"

namespace octile::detail {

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
  bool per_row_weight_scales = false;
  bool batch_invariant = false;
  int num_sms = 0;
  EpilogueKind epilogue = EpilogueKind::kPlain;
  /// Whether routed groups are sure to be no more than `groups`, of at most kFewRows rows each.
  bool has_few_rows = false;
  /// The bytes, up to 128, that divide the weights' row stride. With fewer, rows straddle L2's
  /// lines.
  int row_alignment = kStageRowBytes;

  static constexpr int kFewRows = kSlabRows;

  [[nodiscard]] Extent extent() const { return {rows, cols, k_blocks}; }
  [[nodiscard]] int weight_rows() const { return parts_of(epilogue) * cols; }
  [[nodiscard]] int64_t weight_bytes() const {
    return int64_t{groups} * weight_rows() * k_blocks * kStageRowBytes;
  }
  [[nodiscard]] bool has_unequal_rows() const {
    return grouping == Grouping::kOffsets || grouping == Grouping::kCounts ||
           grouping == Grouping::kRuns;
  }
  /// Over so long a K, a CTA with a lower tile than its neighbour's gets so far ahead that their
  /// weights leave L2 in between. Smaller groups take one tile each, and larger ones even out.
  [[nodiscard]] bool sorts_groups() const {
    return has_unequal_rows() && k_blocks >= 48 && 2 * kSlabRows < rows && rows <= 8 * kSlabRows;
  }
  /// An output that cannot stay in L2 should not push out operands that CTAs have yet to read.
  [[nodiscard]] bool streams_output() const {
    return 1.0 * groups * rows * cols * output_bytes > (64 << 20);
  }
  /// Whether the tokens lie along K. Only weight gradients have a scale for each weight row.
  [[nodiscard]] bool is_wgrad() const {
    return grouping == Grouping::kKOffsets ||
           (grouping == Grouping::kUniform && per_row_weight_scales &&
            epilogue == EpilogueKind::kPlain);
  }
  [[nodiscard]] bool limits_sms() const { return num_sms > 0 && num_sms < hardware.sms; }
  friend bool operator==(const PlanRequest&, const PlanRequest&) = default;
};

/// The request for a problem that is a single group.
PlanRequest request_for(const Problem& problem, const Hardware& hardware,
                        const ExecutionOptions& options);

struct Candidate {
  Plan plan;
  double estimated_us;
};

/// The plans worth considering, fastest first by their estimates.
std::vector<Candidate> candidate_plans(const PlanRequest& request);
bool is_legal(const Plan& plan, const PlanRequest& request);

struct Choice {
  Plan plan;
  /// A kernel that was compiled for this plan and these sizes, to launch in place of the plan's.
  const void* specialized = nullptr;
};

/// The tuned plan if there is one, or else the first candidate. Each thread caches its recent
/// answers.
Choice choose(const PlanRequest& request);
inline Plan choose_plan(const PlanRequest& request) { return choose(request).plan; }

/// Lets tests and tuning look into this thread's planning, and overrule it.
struct PlanProbe {
  std::optional<Plan> forced;
  const void* forced_kernel = nullptr;  // specialized for `forced`
  PlanRequest last_request;
  Choice last_choice;
};
PlanProbe& plan_probe();

}  // namespace octile::detail
