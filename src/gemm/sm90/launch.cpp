#include "gemm/sm90/launch.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "gemm/plan/legality.h"
#include "gemm/planner/cost_model.h"
#include "gemm/sm90/descriptors.h"
#include "gemm/sm90/kernels.h"
#include "gemm/sm90/setup/flat_maps.h"
#include "gemm/sm90/setup/setup.h"

namespace octile::detail {
namespace {

template <int... kShard>
CompiledKernel compiled_kernel(int kernel, std::integer_sequence<int, kShard...> /*shards*/) {
  return std::array{&kernel_in_shard<kShard>...}[kernel % kGemmShards](kernel / kGemmShards);
}

/// For a guess at the first tiles. A wrong one wastes memory's time, so few groups may be empty.
int likely_rows(const Product& product, const PlanRequest& request) {
  constexpr int kFewestRows = 4;
  const Groups& groups = product.groups;
  if (!request.has_unequal_rows() || product.has_ready_weights_and_routing) return 0;
  const bool are_occupied =
      groups.grouping == Grouping::kCounts
          ? product.expected_rows > 0
          : request.groups == groups.count && request.rows >= groups.alignment / 2;
  return are_occupied && request.rows >= kFewestRows ? request.rows : 0;
}

FirstRound first_round(const Product& product, const PlanRequest& request, const Plan& plan) {
  Extent extent = product.groups.extent;
  if (product.groups.is_routed()) extent.rows = likely_rows(product, request);
  return {product.groups.count, extent, plan.tiling(), plan.clusters};
}

PrefetchPace prefetch_pace(const PlanRequest& request, const Plan& plan) {
  // The feeder is needed for the routing as soon as that is there.
  if (request.grouping != Grouping::kUniform) return {plan.prefetch_blocks, 0};
  constexpr double kBytesInFlight = 1.5e6;
  // An SM has about 2. The rest leaves memory a third of its time for the previous kernel.
  constexpr double kCyclesPerNs = 3;
  const double block_bytes = weight_bytes_per_block(plan, request);
  return {std::min(static_cast<int>(std::ceil(kBytesInFlight / block_bytes)), plan.prefetch_blocks),
          static_cast<int>(block_bytes / request.hardware.memory_gb_per_s * kCyclesPerNs)};
}

/// compute-sanitizer takes a TF32 wgmma's rows of scales to be 32 bytes long, where they are 16. If
/// nothing follows the last stage, it would report a read past the end.
int shared_bytes_to_ask_for(const Plan& plan) {
  const int slack = plan.shape().layout == Layout::kOuter ? kSwizzleBytes : 0;
  const SharedLayout layout = plan.shared();
  return std::clamp(layout.stages_end + slack, layout.total_bytes,
                    Hardware::shared_bytes_per_cta(1));
}

/// The grid of a OneTileConfig, if the product suits that.
std::optional<Grid> grid_of_tiles(const Groups& groups, const Plan& plan) {
  constexpr int kMostCtasAlongY = 65535;
  if (groups.is_routed() || groups.count != 1 || !takes_one_tile_form(plan)) return std::nullopt;
  const auto [rows, cols, k_splits] = plan.cluster;
  const int tile_cols = plan.tiling().job_cols(groups.extent) * cols;
  if (tile_cols > kMostCtasAlongY) return std::nullopt;
  return Grid{.ctas = int64_t{plan.tiling().job_rows(groups.extent)} * rows,
              .threads = plan.shape().threads(),
              .cluster_size = rows,
              .shared_bytes = plan.shared().total_bytes,
              .y = {tile_cols, cols},
              .z = {k_splits, k_splits}};
}

}  // namespace

size_t setup_bytes(Product product) {
  Scratch sizer;
  const Setup setup(product, sizer);
  return sizer.used();
}

void launch(const Gpu& gpu, Product product, const PlanRequest& request,
            const SelectedPlan& selected, Scratch scratch, const ExecutionOptions& options,
            const TokenRows& token_rows) {
  GemmParams params{};
  params.first_round = first_round(product, request, selected.plan);
  params.pace = prefetch_pace(request, selected.plan);
  params.token_rows = token_rows;
  Setup setup(product, scratch);
  if (const Problem& problem = product.problem; problem.gather.is_used())
    params.token_rows = {.values = problem.tokens, .k = problem.k, .gather = problem.gather};
  note_alignment(product.problem.output);
  const Grouping grouping = product.groups.grouping;
  encode_descriptors(params.descriptors, gpu, product.problem, product.groups.count, selected.plan,
                     grouping == Grouping::kUniform || grouping == Grouping::kKOffsets);
  params.descriptors.streams_output = request.streams_output();
  params.groups = scheduled(product.groups, request, selected.plan);
  params.activation = product.activation;
  params.constant_routing = product.has_ready_weights_and_routing;
  const bool are_weights_copied = setup.repacks.weights || setup.unflattenings;
  params.constant_weights =
      (options.constant_weights || product.has_ready_weights_and_routing) && !are_weights_copied;
  if (setup.unflattenings)
    params.flat_maps = plan_flat_maps(*setup.unflattenings, gpu, params.descriptors, selected.plan);
  setup.launch(gpu, options);
  launch_gemm(gpu, params, selected, options);
}

void launch_gemm(const Gpu& gpu, GemmParams& params, const SelectedPlan& selected,
                 const LaunchOptions& options) {
  const Plan& plan = selected.plan;
  params.plan = plan;
  params.shared = plan.shared();
  const Grid grid{int64_t{plan.clusters} * plan.cluster.size(), plan.shape().threads(),
                  plan.cluster.size(), shared_bytes_to_ask_for(plan)};
  const CompiledKernel kernel =
      compiled_kernel(plan.kernel, std::make_integer_sequence<int, kGemmShards>{});
  if (params.token_rows.gather.is_used())
    return gpu.launch(kernel.gathering, grid, params, options);
  if (selected.specialized != nullptr)
    return gpu.launch_by_handle(selected.specialized, grid, &params, options);
  if (const std::optional<Grid> tiles = grid_of_tiles(params.groups, plan))
    return gpu.launch(kernel.one_tile, *tiles, params, options);
  gpu.launch(kernel.general, grid, params, options);
}

}  // namespace octile::detail
