// The warp that runs the scheduler, tells the other roles which tile comes next, and sees finished
// tiles off.
#pragma once

#include "core/scheduler.h"
#include "kernels/operand_box.cuh"
#include "kernels/output_boxes.cuh"
#include "kernels/pipeline.cuh"

namespace octile::detail {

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

template <class Config>
OCTILE_DEVICE Tiling tiling_of(const GemmParams& params) {
  return {{Config::kTileRows, Config::kTileCols, Config::kRowUnit},
          Config::plan(params).cluster,
          Config::plan(params).band};
}

OCTILE_DEVICE Seat own_seat() { return {cluster_index(), cluster_count(), cluster_rank()}; }

/// Everyone waits for the first tile, so it is worked out while the barriers are being set up. For
/// routed groups this is a guess, which serves only to prefetch.
template <class Config>
OCTILE_DEVICE void place_first_tile(const GemmParams& params) {
  const Groups& groups = Config::groups(params);
  Extent extent = groups.extent;
  if (groups.is_routed()) {
    prefetch_routing(groups, prefetch_to_l2);
    extent.rows = params.likely_rows;
  }
  const Tile tile = first_tile(groups.count, extent, tiling_of<Config>(params), own_seat());
  if (lane_index() == 0) header().tiles[0].tile = tile;
}

/// Keeps memory busy while the previous kernel ends. That is always safe, since L2 sees its writes.
template <class Config>
OCTILE_DEVICE void prefetch_weights(const GemmParams& params, const Tile& tile) {
  const Plan& plan = Config::plan(params);
  const OperandBox<true> box(params.binding.weight_maps, params.binding.weight_boxes,
                             plan.cluster.weight_sharing(cluster_rank()), tile.group,
                             tile.first_col, tile.cols);
  const CachePolicy policy = weight_policy(plan, tile);
  const bool knows_tile = !Config::groups(params).is_routed() || params.constant_routing;
#pragma unroll 1
  for (int block = knows_tile ? early_loads<Config>(params) : 0;
       block < lesser(tile.k_blocks, plan.prefetch_blocks); ++block) {
    const int k = (tile.first_k_block + block) * k_per_stage(Config::kOperands);
    box.prefetch(k, policy);
    if (Config::kIsGated) box.moved_down(params.groups.extent.cols).prefetch(k, policy);
  }
}

/// Stores the oldest tiles, as the math warps finish them, until only `lead` of those sent are
/// left.
template <class Config>
OCTILE_DEVICE void store_tiles(const GemmParams& params, TileCursor& oldest, const TileCursor& sent,
                               uint32_t lead) {
  if constexpr (Config::kFeederCanStore) {
    if (!Config::feeder_stores(Config::plan(params))) return;
#pragma unroll 1
    for (; oldest.position() + lead < sent.position() && oldest.current().exists(); oldest.skip()) {
      oldest.wait_until_popped();
      if (elect_one()) store_for_math_warps<Config>(params, oldest.current());
      __syncwarp();
    }
  }
}

template <class Config>
OCTILE_DEVICE void feed_tiles(const GemmParams& params) {
  if (!Config::kIsList && elect_one()) prefetch_weights<Config>(params, header().tiles[0].tile);
  __syncwarp();
  wait_for_cluster_headers();
  const Groups& groups = Config::groups(params);
  if (groups.is_routed()) {
    // The fence drops what L1 may hold of older routing, as the wait would.
    params.constant_routing ? __threadfence() : wait_for_previous_kernel();
    prefetch_routing(groups, prefetch_to_l1);
  }
  Scheduler<WarpLanes> scheduler(groups, tiling_of<Config>(params), own_seat());
  TileCursor tiles;
  if (!groups.is_routed()) {
    scheduler.skip_first();
    tiles.skip();
  }
  // The math warps read the next tile before they finish one, and the loaders are further ahead.
  constexpr int kLead = 2;
  TileCursor unstored;
  for (bool has_tile = true; has_tile; tiles.skip()) {
    has_tile = scheduler.advance();
    if (scheduler.holds_tile()) tiles.write(scheduler.tile());
    if (!has_tile && lane_index() == 0) tiles.write(Tile{});
    __syncwarp();
    store_tiles<Config>(params, unstored, tiles, has_tile ? kLead : 0);
  }
}

}  // namespace octile::detail
