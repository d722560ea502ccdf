// The GEMM kernel. It gives each warp a role, and the roles talk through the rings of pipeline.cuh:
//
//     tile feeder --tiles--> operand loader, scale loader --stages--> math warps --> output
//
// The math warps may leave a large tile's output for the feeder to store: see output_boxes.cuh.
#pragma once

#include "gemm/sm90/kernel/gather_loader.cuh"
#include "gemm/sm90/kernel/mainloop.cuh"
#include "gemm/sm90/kernel/quantize_tokens.cuh"
#include "gemm/sm90/kernel/scale_loader.cuh"
#include "gemm/sm90/kernel/split_k.cuh"
#include "gemm/sm90/kernel/tile_feeder.cuh"
#include "gemm/sm90/kernel/tma_loader.cuh"
#include "gemm/sm90/output/output_writer.cuh"
#include "gemm/sm90/output/swapped_writer.cuh"
#include "gemm/sm90/output/zero_fill.cuh"

namespace octile::detail {

template <class Config>
using Writer =
    cuda::std::conditional_t<Config::kSwapped, SwappedWriter<Config>, OutputWriter<Config>>;

template <class Config>
OCTILE_DEVICE void compute_tiles(const GemmParams& params, Tiles<Config> tiles, int warp) {
  Mainloop<Config> mainloop(params, warp);
  const SplitK<Config> split_k(params, warp);
  const Writer<Config> writer(params, warp);
  wait_for_previous_kernel();

  if constexpr (Config::kQuantizesTokens) quantize_tokens<Config>(params, tiles.front());
  for (Tile next = tiles.front(); Config::kHasOneTile || uniform(next.exists());
       tiles.pop_as_warp()) {
    typename Config::Sums sums;
    mainloop.run(Config::share_of(next, warp), sums);
    // Read again, to spare the mainloop registers.
    const Tile share = Config::share_of(tiles.current(), warp);
    next = tiles.second();  // now, so that the epilogue hides the read
    wait_for_output_buffer<Config>(params, tiles.position());
    if (writer.has_rows(share) && split_k.reduce(share, sums)) writer.store(share, sums);
    if constexpr (!Config::kScaleWarpsZeroRows) {
      zero_padding<Config, Config::kMathWarps>(params, tiles.current(), warp);
    }
    if (Config::kHasOneTile) break;
  }
  wait_for_box_reads();  // shared memory must outlive TMA's reads of it
  if constexpr (!Config::kScaleWarpsZeroRows) {
    zero_unused_rows<Config, Config::kMathWarps>(params, tiles.current(), warp);
  }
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
    if (warp == kFeeder && !Config::kHasOneTile) place_first_tile<Config>(params);
    if (warp == (Config::kHasOneTile ? kFeeder : kLoader))
      Config::Loader::template warm_up<Config>(params);
  }
  publish_header<Config>(params);
  const Tiles<Config> tiles = tiles_of<Config>(params);

  if (warp < Config::kMathWarps) {
    wait_for_headers<Config>(params);
    if constexpr (Config::kMovesRegisters) grow_warpgroup_registers<Config::kMathRegisters>();
    compute_tiles<Config>(params, tiles, warp);
  } else {
    if constexpr (Config::kMovesRegisters) shrink_warpgroup_registers<Config::kProducerRegisters>();
    if (warp < kFeeder) {
      load_scales<Config>(params, tiles, warp - Config::kMathWarps);
    } else if (warp == kFeeder) {
      feed_tiles<Config>(params, tiles);
    } else {
      Config::Loader::template run<Config>(params, tiles, pdl);
    }
  }
}

}  // namespace octile::detail
