// The warp that runs the scheduler and tells the other roles which tile comes next.
#pragma once

#include "core/scheduler.h"
#include "kernels/pipeline.cuh"

namespace octile::detail {

/// The scheduler reads 32 routing values at a time. This keeps it from waiting on memory each time.
OCTILE_DEVICE void prefetch_routing(const Groups& groups) {
  constexpr int kValuesPerSector = 8;
  if (groups.grouping == Grouping::kRuns || groups.grouping == Grouping::kList) return;
#pragma unroll 1
  for (int group = lane_index() * kValuesPerSector; group < lesser(groups.count, 1024);
       group += kWarpSize * kValuesPerSector) {
    prefetch_to_l1(static_cast<const int*>(groups.routing) + group * groups.routing_stride);
  }
}

template <class Config>
OCTILE_DEVICE void feed_tiles(const GemmParams& params) {
  // Without routing, the first tile can be known while the previous kernel is still running.
  if (params.groups.is_routed()) {
    wait_for_previous_kernel();
    prefetch_routing(params.groups);
  }
  const Tiling tiling{{Config::kTileRows, Config::kTileCols, Config::kRowUnit},
                      params.plan.cluster,
                      params.plan.band};
  Scheduler<WarpLanes> scheduler(params.groups, tiling,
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
