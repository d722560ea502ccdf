// What a CTA asks the caches for ahead of time. L2 may be asked while the previous kernel still
// runs, since it sees that kernel's writes. L1 may not. A whole warp calls each of these.
#pragma once

#include "gemm/sm90/kernel/operand_box.cuh"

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
  if (groups.grouping == Grouping::kList) return;
  // Usually each group is one run.
  const bool are_runs = groups.grouping == Grouping::kRuns;
  const int64_t values =
      are_runs ? RowRuns::bytes(lesser(groups.count, groups.extent.rows)) / int{sizeof(int)}
               : groups.count;
  const int64_t stride = are_runs ? 1 : groups.routing_stride;
#pragma unroll 1
  for (int value = lane_index() * kValuesPerSector; value < lesser<int64_t>(values, kMostValues);
       value += kWarpSize * kValuesPerSector) {
    prefetch(static_cast<const int*>(groups.routing) + value * stride);
  }
}

/// Keeps memory busy with the start of a tile, less what the loader takes straight into stages.
template <class Config>
OCTILE_DEVICE void prefetch_weights(const GemmParams& params, const Tile& tile) {
  if (elect_one()) {
    const WeightBoxes<Config, true> weights(params, tile);
    const int first = Config::groups(params).is_routed() ? 0 : early_loads<Config>(params);
    const int end = lesser(tile.k_blocks, Config::plan(params).prefetch_blocks);
#pragma unroll 1
    for (int block = first; block < end; ++block) weights.prefetch(k_of<Config>(tile, block));
  }
  __syncwarp();
}

}  // namespace octile::detail
