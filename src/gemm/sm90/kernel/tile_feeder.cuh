// The warp that runs the scheduler, tells the other roles which tile comes next, and may store
// the finished ones.
#pragma once

#include "gemm/core/scheduler.h"
#include "gemm/sm90/kernel/prefetch.cuh"
#include "gemm/sm90/output/output_boxes.cuh"
#include "gemm/sm90/pipeline/start.cuh"

namespace octile::detail {

OCTILE_DEVICE GridPosition own_position() {
  return {cluster_index(), cluster_count(), cluster_rank()};
}

/// Everyone waits for the first tile, so it is worked out while the barriers are being set up.
template <class Config>
OCTILE_DEVICE void place_first_tile(const GemmParams& params) {
  const Tile tile =
      params.first_round.tile(tiling_of<Config>(params), cluster_index(), cluster_rank());
  if (lane_index() == 0) header().tiles[0].tile = tile;
  if (Config::groups(params).is_routed()) prefetch_routing(Config::groups(params), prefetch_to_l2);
  __syncwarp();
}

template <class Config>
OCTILE_DEVICE void feed_tiles(const GemmParams& params, const OnlyTile& tiles) {
  wait_for_headers<Config>(params);
  Config::Loader::template prefetch_weights<Config>(params, tiles.front());
}

template <class Config>
OCTILE_DEVICE void feed_tiles(const GemmParams& params, TileCursor tiles) {
  if (!Config::kIsList) Config::Loader::template prefetch_weights<Config>(params, tiles.current());
  wait_for_headers<Config>(params);
  const Groups& groups = Config::groups(params);
  if (groups.is_routed()) {
    // L1 may still hold older routing from the same addresses. The wait discards it, and where
    // there is no need to wait, so does the fence.
    params.constant_routing ? __threadfence() : wait_for_previous_kernel();
    prefetch_routing(groups, prefetch_to_l1);
  }
  Scheduler<WarpLanes, Config::kCanHalveTiles> scheduler(groups, tiling_of<Config>(params),
                                                         own_position());
  if (!groups.is_routed()) {
    scheduler.skip_first(uniform(tiles.current().is_last));
    tiles.skip();
  }
  // The math warps wait for the next tile before they finish the current one. So the feeder must
  // send that next tile before it waits to store this one, and one more keeps the loaders busy
  // meanwhile.
  constexpr int kLag = 2;
  TileCursor unstored;
  for (bool has_tile = true; has_tile; tiles.skip()) {
    has_tile = scheduler.advance();
    if (scheduler.holds_tile()) tiles.write(scheduler.tile());
    if (!has_tile) {
      const bool must_zero = groups.zero_unused && !scheduler.covered_all_rows();
      if (lane_index() == 0) tiles.write(Tile{.leaves_rows_to_zero = must_zero});
    }
    __syncwarp();
    store_tiles<Config>(params, unstored, tiles.position() - (has_tile ? kLag : 0));
  }
}

}  // namespace octile::detail
