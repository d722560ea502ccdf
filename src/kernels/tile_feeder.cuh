// The warp that runs the scheduler and tells the other roles which tile comes next.
#pragma once

#include "core/scheduler.h"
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
OCTILE_DEVICE void feed_tiles(const GemmParams& params) {
  const Groups& groups = Config::groups(params);
  // Without routing, the first tile can be known while the previous kernel is still running.
  if (groups.is_routed()) {
    prefetch_routing(groups, prefetch_to_l2);
    // The fence drops what L1 may hold of older routing, as the wait would.
    params.constant_routing ? __threadfence() : wait_for_previous_kernel();
    prefetch_routing(groups, prefetch_to_l1);
  }
  const Tiling tiling{{Config::kTileRows, Config::kTileCols, Config::kRowUnit},
                      Config::plan(params).cluster,
                      Config::plan(params).band};
  Scheduler<WarpLanes> scheduler(groups, tiling,
                                 {cluster_index(), cluster_count(), cluster_rank()});
  TileCursor tiles;
  for (bool is_first = true;; is_first = false, tiles.skip()) {
    const bool has_tile = scheduler.advance();
    if (is_first) wait_for_barrier_inits();  // no sooner, since everyone waits for this tile
    if (!has_tile) break;
    if (scheduler.holds_tile()) tiles.write(scheduler.tile());
    __syncwarp();
  }
  if (lane_index() == 0) tiles.write(Tile{});
}

}  // namespace octile::detail
