// A kernel takes about as long as the slowest of three things: its busiest SM's chain of K blocks,
// its traffic to memory, and the time in which the card's power limit supplies its energy.
#include "gemm/plan/cost_model.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "gemm/plan/legality.h"

namespace octile::detail {
namespace {

// Microseconds on an H100, for one K block.
constexpr double kTensorUs = 0.3;       // for a 128x128 tile
constexpr double kStepUs = 0.1;         // for a warpgroup to start a wgmma and see it end
constexpr double kIngestUs = 0.25;      // for an SM to take in 256 rows
constexpr double kL2Us = 0.35;          // for L2 to send every SM 256 rows
constexpr double kLatencyUs = 0.7;      // of a load
constexpr double kMathEnergyUs = 0.22;  // of the power budget, for a 128x128 tile on every SM
constexpr double kLoadEnergyUs = 0.11;  // likewise, for 256 rows

// Microseconds outside the K loop.
constexpr double kLaunchUs = 2;
constexpr double kTileUs = 0.4;
constexpr double kOutputUs = 0.4;    // for 128 columns of a slab
constexpr double kExchangeUs = 1.5;  // for a CTA's share of a split 128x128 tile

/// Activities that overlap take a little longer than the slowest of them.
double overlapped(auto... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

Work count_work(const Plan& plan, const PlanRequest& request) {
  // The host knows only the mean of routed groups' rows, so it assumes a spread.
  static constexpr std::array kSpread{0.73, 0.85, 0.95, 1.05, 1.15, 1.27};
  static constexpr std::array kNoSpread{1.0};
  const std::span<const double> spread =
      request.has_unequal_rows() ? std::span<const double>(kSpread) : kNoSpread;
  const KernelShape& shape = plan.shape();
  const Tiling tiling = plan.tiling();
  const int stacked_warpgroups = shape.side_by_side ? 1 : shape.warpgroups;

  Work work;
  double squares = 0;
  for (const double share : spread) {
    const int rows = std::max(1, static_cast<int>(std::rint(request.rows * share)));
    const int job_rows = tiling.job_rows({.rows = rows});
    const int units = ceil_div(rows, tiling.tile.row_unit);
    const int most_units = ceil_div(units, job_rows * plan.cluster.rows);
    const bool evens_out = request.has_unequal_rows() && plan.cluster.rows == 1;
    const double tile_units = evens_out ? 1.0 * units / job_rows : most_units;
    work.job_rows += job_rows;
    squares += 1.0 * job_rows * job_rows;
    work.rows += job_rows * std::min<double>(rows, tile_units * tiling.tile.row_unit);
    work.slabs += job_rows * (shape.swapped() ? shape.warpgroups * shape.slabs : tile_units);
    work.warpgroup_slabs +=
        job_rows * (shape.swapped() ? shape.slabs : ceil_div(most_units, stacked_warpgroups));
    if (units % (job_rows * plan.cluster.rows) != 0) work.uneven += job_rows;
  }
  for (double* mean : {&work.rows, &work.slabs, &work.warpgroup_slabs, &work.uneven})
    *mean /= work.job_rows;
  work.job_rows /= static_cast<double>(spread.size());
  const double variance =
      squares / static_cast<double>(spread.size()) - work.job_rows * work.job_rows;
  const int job_cols = tiling.job_cols(request.extent());
  work.jobs = work.job_rows * job_cols * request.groups;
  work.jobs_deviation = std::sqrt(std::max(0.0, variance) * request.groups) * job_cols;
  return work;
}

/// How long a math warp is held by its output, next to one that has a slot for every chunk.
double output_wait(const Plan& plan) {
  if (plan.output_buffer == OutputBuffer::kForFeeder) return 0.5;
  const bool reuses_slot =
      plan.output_buffer == OutputBuffer::kOneSlot && plan.shape().slots_per_tile() > 1;
  return reuses_slot ? 1.5 : 1;
}

double time_to_store(const Plan& plan, const PlanRequest& request, const Work& work) {
  const KernelShape& shape = plan.shape();
  const double cols = shape.swapped() ? 4 * work.rows : shape.width;  // lanes store more slowly
  return kOutputUs * cols / kBlock * work.warpgroup_slabs * (request.output_bytes >= 4 ? 2 : 1) *
         output_wait(plan);
}

}  // namespace

double weight_bytes_per_block(const Plan& plan, const PlanRequest& request) {
  const int sharers = std::clamp(plan.tiling().job_rows(request.extent()), 1, plan.band);
  return 1.0 * plan.clusters / sharers * plan.cluster.cols * plan.cluster.k_splits *
         plan.shape().weight_rows() * kStageRowBytes;
}

Rounds::Rounds(const Work& work, int clusters) {
  const auto at = [&](double deviations) {
    const double jobs = work.jobs + deviations * work.jobs_deviation;
    return std::max(1.0, std::ceil(jobs / clusters - 1e-9));
  };
  const double fewest = at(-1.3);
  const double usual = at(0);
  const double most = at(1.3);
  mean = (fewest + at(-0.5) + usual + at(0.5) + most) / 5;
  uncertain_share = 1 - fewest / most;
  last_fill = work.jobs / clusters - (usual - 1);
}

Occupancy::Occupancy(const Plan& plan, const PlanRequest& request, const Work& work)
    : rounds(work, plan.clusters),
      k_blocks(std::max(1, ceil_div(request.k_blocks, plan.cluster.k_splits))),
      ctas(std::min<double>(work.jobs, plan.clusters) * plan.cluster.size()),
      usable_sms(request.hardware.clusters[plan.cluster.size()] * plan.cluster.size()),
      ctas_per_sm(std::ceil(ctas / usable_sms - 1e-9)),
      room(ctas_that_fit(plan)) {}

BlockTimes::BlockTimes(const Plan& plan, const PlanRequest& request, const Work& work,
                       const Occupancy& grid) {
  const KernelShape& shape = plan.shape();
  const double scaling = shape.layout == Layout::kPerBlock ? 1
                         : shape.layout == Layout::kOuter  ? 1.25
                                                           : 1.7;
  const double math = scaling * work.slabs * shape.right_rows() / (2 * kBlock);
  const double requests =
      (work.rows / plan.cluster.cols + 1.0 * shape.weight_rows() / plan.cluster.rows) / 256;
  tensor = kTensorUs * math * grid.ctas_per_sm;
  warpgroup = work.warpgroup_slabs * shape.width *
              (kStepUs / shape.mma_width() + scaling * kTensorUs / (2 * kBlock));
  ingest = kIngestUs * (work.rows + shape.weight_rows()) / 256 * grid.ctas_per_sm;
  l2 = kL2Us * (1 + request.straddling_rows()) * requests * grid.ctas / request.hardware.sms;
  latency = kLatencyUs / plan.stages;
  total = overlapped(tensor, warpgroup, ingest, l2, latency);
  energy = kMathEnergyUs * math + kLoadEnergyUs * requests;
}

Traffic::Traffic(const PlanRequest& request)
    : weights(1e-6 * static_cast<double>(request.weight_bytes())),
      tokens(1e-6 * request.groups * request.k_blocks * kStageRowBytes * request.rows),
      output(1e-6 * request.groups * request.rows * request.cols * request.output_bytes) {}

Estimate::Estimate(const Plan& plan, const PlanRequest& request)
    : work(count_work(plan, request)),
      grid(plan, request, work),
      block(plan, request, work, grid),
      traffic(request),
      output_us(time_to_store(plan, request, work)) {
  const ClusterShape& cluster = plan.cluster;
  const double rounds = grid.rounds.mean;
  between_tiles_us = (rounds - 1) * (kTileUs + output_us);
  chain_us = rounds * grid.k_blocks * block.total + between_tiles_us;
  memory_us = traffic.total() * 1100 / request.hardware.memory_gb_per_s;
  energy_us = work.jobs * cluster.size() * grid.k_blocks / request.hardware.sms * block.energy;
  body_us = overlapped(chain_us, memory_us, energy_us);
  exchange_us =
      kExchangeUs * (1 - 1.0 / cluster.k_splits) * work.slabs * plan.shape().right_rows() / kBlock;
  total_us = kLaunchUs + body_us + exchange_us + output_us;
}

}  // namespace octile::detail
