// A kernel takes about as long as the slowest of three things: its busiest SM's chain of K blocks,
// its traffic to memory, and the time in which the card's power limit supplies its energy.
#include "host/cost_model.h"

#include <algorithm>
#include <cmath>
#include <span>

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

/// Rises from 0 towards 1, and is halfway at `middle`.
double saturated(double amount, double middle) { return amount / (amount + middle); }

/// The share of a stage's rows that lie in two lines of L2.
double straddling(const PlanRequest& request) {
  return 1 - 1.0 * request.row_alignment / kStageRowBytes;
}

/// A plan's jobs. What describes a tile is the mean over them.
struct Work {
  double jobs = 0;
  double jobs_deviation = 0;
  double job_rows = 0;     // in a group
  double rows = 0;         // that are loaded
  double slabs = 0;        // that the tensor cores multiply
  double group_slabs = 0;  // that the busiest warpgroup does
  double uneven = 0;       // the share of tiles whose group has tiles of two heights
};

Work count_work(const Plan& plan, const PlanRequest& request) {
  // The host knows only the mean of routed groups' rows, so it assumes a spread.
  static constexpr std::array kSpread{0.73, 0.85, 0.95, 1.05, 1.15, 1.27};
  static constexpr std::array kNoSpread{1.0};
  const std::span<const double> spread =
      request.has_unequal_rows() ? std::span<const double>(kSpread) : kNoSpread;
  const KernelShape& shape = plan.shape();
  const Tiling tiling = plan.tiling();
  const int stacked_groups = shape.side_by_side ? 1 : shape.math_groups;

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
    work.slabs += job_rows * (shape.swapped() ? shape.math_groups : tile_units);
    work.group_slabs += job_rows * (shape.swapped() ? 1 : ceil_div(most_units, stacked_groups));
    if (units % (job_rows * plan.cluster.rows) != 0) work.uneven += job_rows;
  }
  for (double* mean : {&work.rows, &work.slabs, &work.group_slabs, &work.uneven})
    *mean /= work.job_rows;
  work.job_rows /= static_cast<double>(spread.size());
  const double variance =
      squares / static_cast<double>(spread.size()) - work.job_rows * work.job_rows;
  const int job_cols = tiling.job_cols(request.extent());
  work.jobs = work.job_rows * job_cols * request.groups;
  work.jobs_deviation = std::sqrt(std::max(0.0, variance) * request.groups) * job_cols;
  return work;
}

/// A few jobs more than expected can cost a whole round.
struct Rounds {
  double mean = 0;
  double doubt;      // the share of them that depends on the groups' real sizes
  double last_fill;  // the share of clusters that have a job in the last one

  Rounds(const Work& work, int clusters) {
    const auto at = [&](double deviations) {
      const double jobs = work.jobs + deviations * work.jobs_deviation;
      return std::max(1.0, std::ceil(jobs / clusters - 1e-9));
    };
    const double fewest = at(-1.3);
    const double usual = at(0);
    const double most = at(1.3);
    mean = (fewest + at(-0.5) + usual + at(0.5) + most) / 5;
    doubt = 1 - fewest / most;
    last_fill = work.jobs / clusters - (usual - 1);
  }
};

/// How the jobs fall on the SMs.
struct Occupancy {
  Rounds rounds;
  double k_blocks;  // of a tile
  double ctas;
  double usable_sms;
  double ctas_per_sm;  // on the busiest
  double room;         // how many CTAs fit on an SM

  Occupancy(const Plan& plan, const PlanRequest& request, const Work& work)
      : rounds(work, plan.clusters),
        k_blocks(std::max(1, ceil_div(request.k_blocks, plan.cluster.k_splits))),
        ctas(std::min<double>(work.jobs, plan.clusters) * plan.cluster.size()),
        usable_sms(request.hardware.clusters[plan.cluster.size()] * plan.cluster.size()),
        ctas_per_sm(std::ceil(ctas / usable_sms - 1e-9)),
        room(Hardware::ctas_that_fit(plan)) {}
};

/// What each part of the GPU needs for one K block.
struct BlockTimes {
  double tensor;
  double warpgroup;
  double ingest;
  double l2;
  double latency;
  double energy;  // of one CTA's block, were every SM to do the same

  BlockTimes(const Plan& plan, const PlanRequest& request, const Work& work,
             const Occupancy& grid) {
    const KernelShape& shape = plan.shape();
    const double scaling = shape.layout == Layout::kPerBlock ? 1
                           : shape.layout == Layout::kOuter  ? 1.25
                                                             : 1.7;
    const double math = scaling * work.slabs * shape.right_rows() / (2 * kBlock);
    const double requests =
        (work.rows / plan.cluster.cols + 1.0 * shape.weight_rows() / plan.cluster.rows) / 256;
    tensor = kTensorUs * math * grid.ctas_per_sm;
    warpgroup = work.group_slabs * shape.width *
                (kStepUs / shape.mma_width() + scaling * kTensorUs / (2 * kBlock));
    ingest = kIngestUs * (work.rows + shape.weight_rows()) / 256 * grid.ctas_per_sm;
    l2 = kL2Us * (1 + straddling(request)) * requests * grid.ctas / request.hardware.sms;
    latency = kLatencyUs / plan.stages;
    energy = kMathEnergyUs * math + kLoadEnergyUs * requests;
  }

  [[nodiscard]] double total() const { return overlapped(tensor, warpgroup, ingest, l2, latency); }
};

/// The share of its loads that a GPC has to fetch. It takes consecutive CTAs, and fetches once what
/// several ask for at the same time.
double unshared_loads(const Plan& plan, const Work& work, double job_cols) {
  constexpr double kSmsPerGpc = 16;
  const double jobs = kSmsPerGpc / plan.cluster.size();
  const double down = std::min({1.0 * plan.band, work.job_rows, jobs});
  const double across = std::min(jobs / down, job_cols);
  const double weight_rows = plan.shape().weight_rows();
  return (work.rows / (plan.cluster.cols * across) + weight_rows / (plan.cluster.rows * down)) /
         (work.rows + weight_rows);
}

/// Megabytes to and from memory.
struct Traffic {
  double weights;
  double tokens;
  double output;

  explicit Traffic(const PlanRequest& request) {
    weights = 1e-6 * static_cast<double>(request.weight_bytes());
    tokens = 1e-6 * request.groups * request.k_blocks * kStageRowBytes * request.rows;
    output = 1e-6 * request.groups * request.rows * request.cols * request.output_bytes;
  }

  [[nodiscard]] double total() const { return weights + tokens + output; }
};

/// How long a math warp is held by its output, next to one that has a slot for every chunk.
double output_wait(const Plan& plan) {
  if (plan.output_buffer == OutputBuffer::kForFeeder) return 0.5;
  const bool reuses_slot =
      plan.output_buffer == OutputBuffer::kOneSlot && plan.shape().slots_per_tile() > 1;
  return reuses_slot ? 1.5 : 1;
}

double output_us(const Plan& plan, const PlanRequest& request, const Work& work) {
  const KernelShape& shape = plan.shape();
  const double cols = shape.swapped() ? 4 * work.rows : shape.width;  // lanes store more slowly
  return kOutputUs * cols / kBlock * work.group_slabs * (request.output_bytes >= 4 ? 2 : 1) *
         output_wait(plan);
}

Traits traits_of(auto... values) {
  static_assert(sizeof...(values) == Traits{}.size());
  return {static_cast<float>(values)...};
}

}  // namespace

Analysis analyze(const Plan& plan, const PlanRequest& request) {
  const KernelShape& shape = plan.shape();
  const ClusterShape& cluster = plan.cluster;
  const Work work = count_work(plan, request);
  const Occupancy grid(plan, request, work);
  const BlockTimes block(plan, request, work, grid);
  const Traffic traffic(request);
  const double sms = request.hardware.sms;
  const double rounds = grid.rounds.mean;

  const double block_us = block.total();
  const double output = output_us(plan, request, work);
  const double between_tiles = (rounds - 1) * (kTileUs + output);
  const double chain = rounds * grid.k_blocks * block_us + between_tiles;
  const double memory = traffic.total() * 1100 / request.hardware.memory_gb_per_s;
  const double energy = work.jobs * cluster.size() * grid.k_blocks / sms * block.energy;
  const double body = overlapped(chain, memory, energy);
  const double exchange =
      kExchangeUs * (1 - 1.0 / cluster.k_splits) * work.slabs * shape.right_rows() / kBlock;
  const double total = kLaunchUs + body + exchange + output;

  const TileShape tile = shape.tile();
  const double job_cols = work.jobs / (work.job_rows * request.groups);
  const double in_flight_mb = 1e-6 * grid.ctas / cluster.rows * shape.weight_rows() *
                              kStageRowBytes *
                              std::min<double>(plan.stages, rounds * grid.k_blocks);
  // clang-format off
  return {total, traits_of(
      // What limits it.
      block.tensor / block_us, block.warpgroup / block_us, block.ingest / block_us,
      block.l2 / block_us, block.latency / block_us,
      chain / body, memory / body, energy / body, between_tiles / chain,
      body / total, exchange / total, output / total,
      saturated(total, 5), saturated(total, 50),
      saturated(in_flight_mb, 4), saturated(grid.k_blocks, 12),
      unshared_loads(plan, work, job_cols), std::min(1.0, plan.prefetch_blocks / grid.k_blocks),
      // How it fills the GPU.
      1 / rounds, saturated(rounds, 8), work.jobs / (rounds * plan.clusters),
      std::min(1.0, grid.ctas / sms), grid.ctas / (grid.ctas_per_sm * grid.usable_sms),
      grid.rounds.doubt, grid.rounds.last_fill,
      1 / grid.ctas_per_sm, grid.room > grid.ctas_per_sm, std::min(1.0, grid.room * sms / grid.ctas / 4),
      // CTAs that start beside the previous kernel's may crowd onto some SMs.
      1 - grid.ctas_per_sm / std::max(grid.room, grid.ctas_per_sm),
      grid.room > grid.ctas_per_sm && grid.ctas_per_sm > 1,
      // How its tiles fit the problem.
      request.rows / (work.job_rows * cluster.rows * tile.rows),
      request.cols / (job_cols * cluster.cols * tile.cols),
      work.slabs * shape.right_rows() / (work.group_slabs * shape.math_groups * shape.width),
      1 / work.job_rows, saturated(job_cols, 8), saturated(work.rows, 32), work.uneven,
      // The plan.
      std::log2(cluster.rows) / 2, std::log2(cluster.cols) / 2, cluster.sharers() > 1,
      1 - 1.0 / cluster.k_splits, cluster.size() > 2, cluster.size() / 8.0, 2.0 / plan.stages,
      plan.output_buffer == OutputBuffer::kOneSlot, plan.output_buffer == OutputBuffer::kForFeeder,
      plan.output_buffer == OutputBuffer::kInStages,
      plan.streaming_rows > 0, plan.fetch_ahead && plan.stages % 2 != 0,
      // The kernel.
      shape.swapped(), shape.layout == Layout::kPerRow, shape.layout == Layout::kOuter,
      shape.side_by_side, shape.math_groups == 1, shape.math_groups == 3, shape.width / 256.0,
      shape.width % kSlabRows != 0, 32.0 / tile.cols,
      // The problem.
      request.has_unequal_rows(), request.grouping == Grouping::kUniform,
      request.grouping == Grouping::kRuns, request.epilogue != EpilogueKind::kPlain,
      request.has_few_rows, request.sorts_groups(),
      request.output_bytes >= 4, traffic.weights / traffic.total(),
      traffic.output / traffic.total(), saturated(traffic.total(), 40),
      saturated(request.rows, 128), straddling(request))};
  // clang-format on
}

}  // namespace octile::detail
