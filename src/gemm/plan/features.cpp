#include "gemm/plan/features.h"

#include <algorithm>

#include "gemm/plan/legality.h"

namespace octile::detail {
namespace {

/// Rises from 0 towards 1, and is halfway at `middle`.
double saturated(double amount, double middle) { return amount / (amount + middle); }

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

}  // namespace

Features features_of(const Plan& plan, const PlanRequest& request, const Estimate& estimate) {
  const KernelShape& shape = plan.shape();
  const TileShape tile = shape.tile();
  const ClusterShape& cluster = plan.cluster;
  const Work& work = estimate.work;
  const Occupancy& grid = estimate.grid;
  const BlockTimes& block = estimate.block;
  const Traffic& traffic = estimate.traffic;
  const double sms = request.hardware.sms;
  const double rounds = grid.rounds.mean;
  const double job_cols = work.jobs / (work.job_rows * request.groups);
  const double in_flight_mb = 1e-6 * grid.ctas / cluster.rows * shape.weight_rows() *
                              kStageRowBytes *
                              std::min<double>(plan.stages, rounds * grid.k_blocks);
  return {{
      // What limits it.
      {"tensor_core_share", block.tensor / block.total},
      {"warpgroup_share", block.warpgroup / block.total},
      {"ingest_share", block.ingest / block.total},
      {"l2_share", block.l2 / block.total},
      {"latency_share", block.latency / block.total},
      {"chain_share", estimate.chain_us / estimate.body_us},
      {"memory_share", estimate.memory_us / estimate.body_us},
      {"energy_share", estimate.energy_us / estimate.body_us},
      {"between_tiles_share", estimate.between_tiles_us / estimate.chain_us},
      {"body_share", estimate.body_us / estimate.total_us},
      {"exchange_share", estimate.exchange_us / estimate.total_us},
      {"output_share", estimate.output_us / estimate.total_us},
      {"time_around_5_us", saturated(estimate.total_us, 5)},
      {"time_around_50_us", saturated(estimate.total_us, 50)},
      {"weights_in_flight", saturated(in_flight_mb, 4)},
      {"k_blocks", saturated(grid.k_blocks, 12)},
      {"unshared_loads", unshared_loads(plan, work, job_cols)},

      // How it fills the GPU.
      {"inverse_rounds", 1 / rounds},
      {"rounds", saturated(rounds, 8)},
      {"rounds_fill", work.jobs / (rounds * plan.clusters)},
      {"sms_in_use", std::min(1.0, grid.ctas / sms)},
      {"sm_balance", grid.ctas / (grid.ctas_per_sm * grid.usable_sms)},
      {"uncertain_rounds", grid.rounds.uncertain_share},
      {"last_round_fill", grid.rounds.last_fill},
      {"inverse_ctas_per_sm", 1 / grid.ctas_per_sm},
      {"leaves_room", grid.room > grid.ctas_per_sm},
      {"room_per_cta", std::min(1.0, grid.room * sms / grid.ctas / 4)},
      // CTAs that start beside the previous kernel's may crowd onto some SMs.
      {"free_room_share", 1 - grid.ctas_per_sm / std::max(grid.room, grid.ctas_per_sm)},
      {"shares_sms_and_leaves_room", grid.room > grid.ctas_per_sm && grid.ctas_per_sm > 1},

      // How its tiles fit the problem.
      {"row_fill", request.rows / (work.job_rows * cluster.rows * tile.rows)},
      {"col_fill", request.cols / (job_cols * cluster.cols * tile.cols)},
      {"warpgroup_balance",
       work.slabs * shape.right_rows() / (work.warpgroup_slabs * shape.warpgroups * shape.width)},
      {"inverse_job_rows", 1 / work.job_rows},
      {"job_cols", saturated(job_cols, 8)},
      {"rows_in_tile", saturated(work.rows, 32)},
      {"uneven_tiles", work.uneven},

      // The plan.
      {"cluster_rows", (cluster.rows >> 1) / 2.0},
      {"cluster_cols", (cluster.cols >> 1) / 2.0},
      {"multicasts", cluster.sharers() > 1},
      {"k_splits", 1 - 1.0 / cluster.k_splits},
      {"has_large_cluster", cluster.size() > 2},
      {"cluster_size", cluster.size() / 8.0},
      {"inverse_stages", 2.0 / plan.stages},
      {"output_in_one_slot", plan.output_buffer == OutputBuffer::kOneSlot},
      {"output_for_feeder", plan.output_buffer == OutputBuffer::kForFeeder},
      {"output_in_stages", plan.output_buffer == OutputBuffer::kInStages},
      {"streams_weights", plan.streaming_rows > 0},
      {"fetches_ahead_with_odd_stages", plan.fetch_ahead && plan.stages % 2 != 0},

      // The kernel.
      {"is_swapped", shape.swapped()},
      {"has_one_tile_form", request.is_single_matrix() && takes_one_tile_form(plan)},
      {"is_per_row", shape.layout == Layout::kPerRow},
      {"is_outer", shape.layout == Layout::kOuter},
      {"is_side_by_side", shape.side_by_side},
      {"has_one_warpgroup", shape.warpgroups == 1},
      {"has_three_warpgroups", shape.warpgroups == 3},
      {"width", shape.width / 256.0},
      {"has_odd_width", shape.width % kSlabRows != 0},
      {"inverse_tile_cols", 32.0 / tile.cols},

      // The problem.
      {"has_unequal_rows", request.has_unequal_rows()},
      {"is_dense", request.grouping == Grouping::kUniform},
      {"has_indices", request.grouping == Grouping::kRuns},
      {"has_activation", request.epilogue != EpilogueKind::kPlain},
      {"has_few_rows", request.has_few_rows},
      {"sorts_groups", request.sorts_groups()},
      {"has_wide_output", request.output_bytes >= 4},
      {"weight_traffic_share", traffic.weights / traffic.total()},
      {"output_traffic_share", traffic.output / traffic.total()},
      {"traffic", saturated(traffic.total(), 40)},
      {"rows", saturated(request.rows, 128)},
      {"straddling_rows", request.straddling_rows()},
  }};
}

}  // namespace octile::detail
