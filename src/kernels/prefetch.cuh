// What a CTA asks the caches for ahead of time. L2 may be asked while the previous kernel still
// runs, since it sees that kernel's writes. L1 may not. A whole warp calls each of these.
#pragma once

#include "kernels/operand_box.cuh"

namespace octile::detail {

OCTILE_DEVICE void prefetch_maps(const Binding& binding) {
  if (elect_one()) {
#pragma unroll 1
    for (int i = 0; i < binding.weight_boxes.rungs; ++i) prefetch_map(binding.weight_maps[i]);
#pragma unroll 1
    for (int i = 0; i < binding.token_boxes.rungs; ++i) prefetch_map(binding.token_maps[i]);
    if (binding.has_output_map) prefetch_map(binding.output_map);
  }
  __syncwarp();
}

/// Asks for the routing values, which the scheduler would otherwise wait for 32 at a time.
template <class Prefetch>
OCTILE_DEVICE void prefetch_routing(const Groups& groups, Prefetch prefetch) {
  constexpr int kValuesPerSector = 8;
  constexpr int kMostValues = 1024;
  if (groups.grouping == Grouping::kRuns || groups.grouping == Grouping::kList) return;
#pragma unroll 1
  for (int group = lane_index() * kValuesPerSector; group < lesser(groups.count, kMostValues);
       group += kWarpSize * kValuesPerSector) {
    prefetch(static_cast<const int*>(groups.routing) + group * groups.routing_stride);
  }
}

/// Keeps memory busy with the start of a tile, less what the loader takes straight into stages.
template <class Config>
OCTILE_DEVICE void prefetch_weights(const GemmParams& params, const Tile& tile) {
  if (elect_one()) {
    const Plan& plan = Config::plan(params);
    const OperandBox<true> box(params.binding.weight_maps, params.binding.weight_boxes,
                               plan.cluster.weight_sharing(cluster_rank()), tile.group,
                               tile.first_col, tile.cols);
    const CachePolicy policy = weight_policy(plan, tile);
    const int first = Config::groups(params).is_routed() ? 0 : early_loads<Config>(params);
#pragma unroll 1
    for (int block = first; block < lesser(tile.k_blocks, plan.prefetch_blocks); ++block) {
      const int k = (tile.first_k_block + block) * k_per_stage(Config::kOperands);
      box.prefetch(k, policy);
      if (Config::kIsGated) box.moved_down(params.groups.extent.cols).prefetch(k, policy);
    }
  }
  __syncwarp();
}

}  // namespace octile::detail
