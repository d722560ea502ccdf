// The warp that runs the scheduler, tells the other roles which tile comes next, and sees finished
// tiles off.
#pragma once

#include "core/scheduler.h"
#include "kernels/output_boxes.cuh"
#include "kernels/output_chores.cuh"
#include "kernels/pipeline.cuh"
#include "kernels/prefetch.cuh"

namespace octile::detail {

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
  __syncwarp();
}

template <class Config>
OCTILE_DEVICE void feed_tiles(const GemmParams& params) {
  if (!Config::kIsList) prefetch_weights<Config>(params, header().tiles[0].tile);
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
  // Math warps wait for the next tile before they finish one, so storing must lag by at least that
  // one. The loaders are further ahead still.
  constexpr int kLag = 2;
  TileCursor unstored;
  for (;; tiles.skip()) {
    const bool has_tile = scheduler.advance();
    if (scheduler.holds_tile()) tiles.write(scheduler.tile());
    if (!has_tile && lane_index() == 0) tiles.write(Tile{});
    __syncwarp();
    // The last tiles are still being multiplied, which hides the search.
    if (!Config::kIsList && !has_tile && groups.zero_unused) zero_unused_rows(params);
    store_tiles<Config>(params, unstored, tiles.position() - (has_tile ? kLag : 0));
    if (!has_tile) return;
  }
}

}  // namespace octile::detail
