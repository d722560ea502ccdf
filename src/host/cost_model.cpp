// A kernel takes about as long as the slowest of three things: its busiest SM's chain of K blocks,
// its traffic to memory, and the time in which the card's power limit supplies its energy.
#include "host/cost_model.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "host/calibration.h"

namespace octile::detail {
namespace {

using namespace calibration;

double soft_max(std::initializer_list<double> times, double sharpness) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, sharpness);
  return std::pow(sum, 1 / sharpness);
}

/// A plan's jobs. What describes a tile is the mean over them.
struct Work {
  double jobs = 0;
  double job_rows = 0;  // in a group
  double rows = 0;
  double slabs = 0;        // that the tensor cores multiply
  double group_slabs = 0;  // that the busiest warpgroup does
};

Work count_work(const Plan& plan, const PlanRequest& request) {
  // The host knows only the mean of routed groups' rows, so it assumes a spread.
  static constexpr std::array kSpread{0.73, 0.85, 0.95, 1.05, 1.15, 1.27};
  static constexpr std::array kNoSpread{1.0};
  const std::span<const double> spread =
      request.has_unequal_rows() ? std::span<const double>(kSpread) : kNoSpread;
  const KernelShape& shape = plan.shape();
  const Tiling tiling = plan.tiling();

  Work work;
  for (const double share : spread) {
    const int rows = std::max(1, static_cast<int>(std::lround(request.rows * share)));
    const int job_rows = tiling.job_rows({.rows = rows});
    const int units = ceil_div(rows, tiling.tile.row_unit);
    const int most_units = ceil_div(units, job_rows * plan.cluster.rows);
    const bool evens_out = request.has_unequal_rows() && plan.cluster.rows == 1;
    const double tile_units = evens_out ? 1.0 * units / job_rows : most_units;
    work.job_rows += job_rows;
    work.rows += job_rows * std::min<double>(rows, tile_units * tiling.tile.row_unit);
    work.slabs += job_rows * (shape.swapped() ? shape.math_groups : tile_units);
    work.group_slabs += job_rows * (shape.swapped()      ? 1
                                    : shape.side_by_side ? most_units
                                                         : ceil_div(most_units, shape.math_groups));
  }
  for (double* mean : {&work.rows, &work.slabs, &work.group_slabs}) *mean /= work.job_rows;
  work.job_rows /= static_cast<double>(spread.size());
  work.jobs = work.job_rows * tiling.job_cols(request.extent()) * request.groups;
  return work;
}

class Estimate {
 public:
  Estimate(const Plan& plan, const PlanRequest& request)
      : plan_(plan),
        request_(request),
        shape_(plan.shape()),
        cluster_(plan.cluster),
        work_(count_work(plan, request)),
        rounds_(std::ceil(work_.jobs / plan.clusters - 1e-9)),
        k_blocks_(ceil_div(request.k_blocks, cluster_.k_splits)),
        ctas_(std::min<double>(work_.jobs, plan.clusters) * cluster_.size()),
        ctas_per_sm_(std::ceil(ctas_ / usable_sms() - 1e-9)),
        weight_mb_(megabytes(request.weight_rows(), 1.0 * request.k_blocks * kStageRowBytes)),
        output_mb_(megabytes(request.rows, 1.0 * request.cols * request.output_bytes)),
        total_mb_(weight_mb_ + output_mb_ +
                  megabytes(request.rows, 1.0 * request.k_blocks * kStageRowBytes)) {}

  [[nodiscard]] double total_us() const {
    const double chain_us =
        rounds_ * k_blocks_ * block_us() + (rounds_ - 1) * (kTileUs + output_us());
    const double memory = memory_us();
    const double body_us = soft_max({chain_us, memory, energy_us()}, kKernelOverlap);
    return body_us * std::exp(correction(memory * memory / (body_us * body_us))) + ends_us();
  }

 private:
  [[nodiscard]] double megabytes(int rows, double row_bytes) const {
    return 1e-6 * request_.groups * rows * row_bytes;
  }
  [[nodiscard]] int usable_sms() const {
    return request_.hardware.clusters[cluster_.size()] * cluster_.size();
  }
  [[nodiscard]] int weight_rows() const { return shape_.weight_rows(); }
  [[nodiscard]] double column_scales() const { return shape_.layout != Layout::kPerBlock ? 1 : 0; }
  [[nodiscard]] bool multicasts() const { return cluster_.sharers() > 1; }
  [[nodiscard]] double width() const { return 1.0 * shape_.width / kBlock; }

  /// In units of 128x128.
  [[nodiscard]] double tile_area() const { return work_.slabs * shape_.right_rows() / kBlock / 2; }

  /// What a CTA asks L2 for in a K block, in units of 256 rows.
  [[nodiscard]] double requests() const {
    return (work_.rows * (1 - kSharedTokensSaving * (2 - 2.0 / cluster_.cols)) +
            weight_rows() * (1 - kSharedWeightsSaving * (2 - 2.0 / cluster_.rows))) /
           256;
  }

  [[nodiscard]] double block_us() const {
    const double tensor = kTensorUs * tile_area() * (1 + kColumnScaleTensorShare * column_scales());
    const double steps = work_.group_slabs * shape_.width / shape_.mma_width();
    const double scaling =
        work_.group_slabs * width() * (kStepUsPerWidth + kColumnScaleStepUs * column_scales());
    const double ingest = kIngestUs * (work_.rows + weight_rows()) / 256;
    const double latency =
        (kLoadLatencyUs +
         kColdWeightsLatencyUs * std::min(1.0, 2 / (work_.job_rows * cluster_.rows)) +
         kHeavyWritesLatencyUs * output_mb_ / total_mb_ * std::min(1.0, output_mb_ / 25)) *
        (multicasts() ? 1 + kMulticastLatencyShare : 1);
    return soft_max({ctas_per_sm_ * tensor, steps * kStepUs + scaling, ctas_per_sm_ * ingest,
                     kL2Us * requests() * ctas_ / request_.hardware.sms,
                     latency / (plan_.stages - kStagesInUse)},
                    kBlockOverlap);
  }

  [[nodiscard]] double output_us() const {
    const int bytes = std::min(request_.output_bytes, 4);
    const double cols = shape_.swapped() ? work_.rows : shape_.width;
    const bool by_lanes = shape_.swapped() || shape_.width * bytes < OutputSlot::kRowBytes;
    const bool waits = plan_.output_buffer == OutputBuffer::kOneSlot && shape_.slots_per_tile() > 1;
    return cols / kBlock * work_.group_slabs * (bytes == 4 ? 2 : 1) *
           (kOutputUs + (waits ? kOneSlotOutputUs : 0) + (by_lanes ? kLaneOutputUs : 0));
  }

  [[nodiscard]] double memory_us() const {
    const double stages = std::clamp<double>(rounds_ * k_blocks_, 1, plan_.stages);
    const double in_flight_mb =
        1e-6 * ctas_ / cluster_.rows * stages * weight_rows() * kStageRowBytes;
    // The longer a tile takes, the further apart two that read the same weights can drift.
    const double reread =
        request_.has_unequal_rows() ? kDriftShare * std::min(1.0, k_blocks_ / 56) : kRereadShare;
    return kUsPerMegabyte * (total_mb_ * (1 + kMegabytesInFlight / in_flight_mb) +
                             weight_mb_ * reread * std::clamp(work_.job_rows - 1, 0.0, 3.0));
  }

  [[nodiscard]] double energy_us() const {
    const double blocks_per_sm = work_.jobs * cluster_.size() * k_blocks_ / request_.hardware.sms;
    return blocks_per_sm *
           (kMathEnergyUs * tile_area() * (1 + kColumnScaleEnergyShare * column_scales()) +
            kLoadEnergyUs * requests());
  }

  /// What is left once the above are accounted for, as the logarithm of a factor.
  [[nodiscard]] double correction(double memory_bound) const {
    double sum = 0;
    const auto add = [&](const Effect& effect, auto amount) {
      sum += static_cast<double>(amount) *
             std::lerp(effect.when_compute_bound, effect.when_memory_bound, memory_bound);
    };
    const double slots = rounds_ * ctas_per_sm_ * request_.hardware.sms;
    add(kSharesTokens, cluster_.cols > 1);
    add(kSharesWeights, cluster_.rows > 1);
    add(kFewStages, plan_.stages <= 3);
    add(kPairsInUnequalGroups, multicasts() && request_.has_unequal_rows() && work_.job_rows > 1);
    add(kCrowdedClusters, cluster_.k_splits > 2 && ctas_ > 0.8 * usable_sms());
    add(kSharesSm, ctas_per_sm_ > 1);
    add(kIdleSms, 1 - work_.jobs * cluster_.size() / slots);
    add(kThreeWarpgroups, shape_.math_groups == 3);
    // A group that just outgrows one tall tile leaves a warpgroup idle in each of its two.
    const bool divides_groups = request_.has_unequal_rows() && work_.job_rows > 1.3;
    add(kThreeWarpgroupsInDividedGroups,
        shape_.math_groups == 3 && divides_groups ? 1 / work_.job_rows : 0);
    add(kTwoSlabs, shape_.slabs == 2);
    add(kOneWarpgroup, shape_.math_groups == 1);
    add(kColumnScalesForTwoSlabs,
        shape_.layout == Layout::kPerRow && shape_.left_rows() == 2 * kSlabRows && rounds_ > 2);
    add(kWideOutput, rounds_ > 1 ? work_.group_slabs * width() * output_mb_ / total_mb_ : 0);
    return sum;
  }

  /// Starting, and finishing the last tile.
  [[nodiscard]] double ends_us() const {
    const int resident_bytes = plan_.shared().total_bytes + Hardware::kReservedSharedBytes;
    const int room = std::min(shape_.ctas_per_sm, Hardware::kSharedBytesPerSm / resident_bytes);
    const double messages = (cluster_.k_splits - 1) * shape_.slabs * width();
    return kLaunchUs + kLastOutputShare * output_us() + (multicasts() ? kMulticastUs : 0) +
           (room < 2 * ctas_per_sm_ ? kNoOverlapUs : 0) +
           (messages > 0 ? kSplitUs + kSplitUsPerMessage * messages : 0);
  }

  const Plan& plan_;
  const PlanRequest& request_;
  const KernelShape& shape_;
  const ClusterShape& cluster_;
  Work work_;
  double rounds_;
  double k_blocks_;  // of a tile
  double ctas_;
  double ctas_per_sm_;
  double weight_mb_;
  double output_mb_;
  double total_mb_;
};

}  // namespace

double estimate_us(const Plan& plan, const PlanRequest& request) {
  return Estimate(plan, request).total_us();
}

}  // namespace octile::detail
