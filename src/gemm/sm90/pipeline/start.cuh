// How a CTA sets up its barriers, and how its roles learn that they can use them.
#pragma once

#include "gemm/sm90/pipeline/pipeline.cuh"

namespace octile::detail {

/// Each math warp takes a share of the barriers. One warp's lanes would only take turns, at 50
/// cycles for each.
template <class Config>
OCTILE_DEVICE void init_barriers(const GemmParams& params, int warp) {
  const int stage_count = Config::shared(params).stages;
  const int readers = Config::kMathWarps * Config::plan(params).cluster.sharers();
  auto* stages = reinterpret_cast<typename Config::Stage*>(&header() + 1);
  if (elect_one()) {
    init(header().inbox_full[warp], 1);
    if (warp == Config::kMathWarps - 1) init(header().loader_started, 1);
#pragma unroll 1
    for (int stage = warp; stage < stage_count; stage += Config::kMathWarps) {
      init(stages[stage].full, Config::Loader::kStageArrivals + kScaleWarps);
      init(stages[stage].empty, readers);
    }
    if constexpr (!Config::kHasOneTile) {
#pragma unroll 1
      for (int slot = warp; slot < Header::kTileSlots; slot += Config::kMathWarps) {
        init(header().tiles[slot].full, 1);
        init(header().tiles[slot].empty, Config::kMathWarps + kScaleWarps + 1);
      }
      if (Config::kFeederCanStore && warp == 1) init(header().output_slots_empty, 1);
      // Without routing, the feeder is writing the first tile, and `publish_header` covers that.
      if (warp == 0 && !Config::groups(params).is_routed()) arrive(header().tiles[0].full);
    }
    fence_barrier_inits();
  }
  __syncwarp();
}

/// Every warp calls this once, in the same place. Then it may read tiles.
template <class Config>
OCTILE_DEVICE void publish_header(const GemmParams& params) {
  if (Config::plan(params).cluster.size() > 1) cluster_arrive();
  if (!Config::kHasOneTile) __syncthreads();
}

/// And this, once, before it uses a stage, signals another CTA or exits.
template <class Config>
OCTILE_DEVICE void wait_for_headers(const GemmParams& params) {
  if (Config::plan(params).cluster.size() > 1) {
    cluster_wait();
  } else if (Config::kHasOneTile) {
    sync_roles<Config::kThreads>();
  }
}

}  // namespace octile::detail
