// The GEMM kernel. It gives each warp a role, and the roles meet only in the rings of pipeline.cuh:
//
//     tile feeder --tiles--> operand loader, scale loader --stages--> math warps --> output
//
// A large tile's output may take a last step through the feeder.
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/mainloop.cuh"
#include "kernels/operand_loader.cuh"
#include "kernels/scale_loader.cuh"
#include "kernels/split_k.cuh"
#include "kernels/tile_feeder.cuh"

namespace octile::detail {

template <class Config>
OCTILE_DEVICE void compute_tiles(const GemmParams& params, int warp) {
  Mainloop<Config> mainloop(params, warp);
  const SplitK<Config> split_k(params, warp);
  const Epilogue<Config> epilogue(params, warp);
  wait_for_cluster_headers();
  wait_for_previous_kernel();

  TileCursor tiles;
  for (Tile next = tiles.front(); uniform(next.exists()); tiles.pop_as_warp()) {
    typename Config::Sums sums;
    mainloop.run(Config::share_of(next, warp), sums);
    // Read again, to spare the mainloop registers.
    const Tile share = Config::share_of(tiles.current(), warp);
    next = tiles.second();  // now, so that the epilogue hides the read
    epilogue.wait_for_buffer(tiles.position());
    if (epilogue.has_rows(share) && split_k.reduce(share, sums)) epilogue.store(share, sums);
  }
  wait_for_box_reads();  // shared memory must outlive TMA's reads of it
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kCtasPerSm)
    gemm_kernel(const __grid_constant__ GemmParams params, bool pdl) {
  constexpr int kFeeder = Config::kMathWarps + kScaleWarps;
  constexpr int kLoader = kFeeder + 1;
  const int warp = warp_index();
  if (warp < Config::kMathWarps) {
    init_barriers<Config>(params, warp);
  } else if (!Config::kIsList) {
    if (warp == kFeeder) place_first_tile<Config>(params);
    if (warp == kLoader) prefetch_maps(params.binding);
  }
  publish_header();

  if (warp < Config::kMathWarps) {
    if constexpr (Config::kMovesRegisters) grow_warpgroup_registers<Config::kMathRegisters>();
    compute_tiles<Config>(params, warp);
  } else {
    if constexpr (Config::kMovesRegisters) shrink_warpgroup_registers<Config::kProducerRegisters>();
    if (warp < kFeeder) {
      load_scales<Config>(params);
    } else if (warp == kFeeder) {
      feed_tiles<Config>(params);
    } else {
      load_operands<Config>(params, pdl);
    }
  }
}

}  // namespace octile::detail
