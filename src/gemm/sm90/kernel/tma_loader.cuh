// The operand loader that fills stages with tokens and weights through TMA. `TmaLoader`, at the
// end, is all that the rest of the kernel knows of a loader.
//
// One thread does the work. It takes a dozen cycles over each dependent instruction, and a small
// tile uses up a K block in a few hundred. So everything is decided once for a tile, and a block
// costs one wait and one box for each operand.
#pragma once

#include "gemm/sm90/kernel/flat_maps.cuh"
#include "gemm/sm90/kernel/operand_boxes.cuh"
#include "gemm/sm90/pipeline/start.cuh"

namespace octile::detail {

/// How many K blocks of weights go straight into stages while the previous kernel ends.
template <class Config>
OCTILE_DEVICE int early_loads(const GemmParams& params) {
  if (!params.constant_weights) return 0;
  return lesser(params.pace.first_blocks, Config::shared(params).stages);
}

/// They still have to arrive on our `empty` barriers.
template <class Config>
OCTILE_DEVICE void outlive_partners(const GemmParams& params,
                                    StageCursor<typename Config::Stage> stage) {
#pragma unroll 1
  for (int i = 0; i < Config::shared(params).stages; ++i, stage.advance()) stage.wait_until_empty();
}

template <class Config, bool kSharesTokens, bool kSharesWeights>
class StageFiller {
 public:
  OCTILE_DEVICE StageFiller(const GemmParams& params, bool pdl)
      : params_(params), pdl_(pdl), stage_(Config::shared(params)) {}

  /// For a whole warp.
  OCTILE_DEVICE void run(Tiles<Config> tiles) {
    Tile tile = tiles.front();
    Boxes boxes(params_, tile);
    wait_for_headers<Config>(params_);
    FlatMapCursor<Config> flat_maps(params_);
    if (!elect_one()) return;

    for (bool is_first = true; tile.exists(); is_first = false) {
      tiles.pop();
      flat_maps.redirect(tile, boxes);
      if (Config::kIsList) boxes.acquire_maps();
      load_tile(tile, boxes, is_first ? start_up(tile, boxes) : 0);
      if (Config::kHasOneTile) break;
      tile = tiles.front();
      boxes = Boxes(params_, tile);
    }
    wait_for_previous_kernel();
    let_next_kernel_start(pdl_);
    if (kSharesTokens || kSharesWeights) outlive_partners<Config>(params_, stage_);
  }

 private:
  using Stage = typename Config::Stage;
  static constexpr int kBlockDepth = k_per_stage(Config::kOperands);

  struct Boxes {
    OperandBox<kSharesTokens> tokens;
    WeightBoxes<Config, kSharesWeights> weights;

    OCTILE_DEVICE Boxes(const GemmParams& params, const Tile& tile)
        : tokens(Config::descriptors(params, tile).token_maps,
                 Config::descriptors(params, tile).token_boxes,
                 Config::plan(params).cluster.token_sharing(cluster_rank()), tile.group,
                 tile.first_row, tile.rows,
                 Config::kHasOneTile ? Descriptors::kKnownTokenBoxes : Descriptors::kTokenBoxes),
          weights(params, tile) {}

    OCTILE_DEVICE void acquire_maps() const {
      acquire_map(tokens.map());
      acquire_map(weights.map());
    }
  };

  /// Waits for the previous kernel, before which weights that are promised to be constant may be
  /// loaded. Returns how many blocks it loaded.
  OCTILE_DEVICE int start_up(const Tile& tile, const Boxes& boxes) {
    const int loaded = lesser(tile.k_blocks, early_loads<Config>(params_));
    StageCursor<Stage> ahead = stage_;
#pragma unroll 1
    for (int block = 0; block < loaded; ++block, ahead.advance()) {
      load_weights(boxes, *ahead, k_of<Config>(tile, block));
    }
    wait_for_previous_kernel();
    arrive(header().loader_started);
#pragma unroll 1
    for (int block = 0; block < loaded; ++block, stage_.advance()) {
      load_tokens(boxes, *stage_, k_of<Config>(tile, block));
    }
    return loaded;
  }

  OCTILE_DEVICE void load_tile(const Tile& tile, const Boxes& boxes, int first_block) {
    const int handover_block =
        greater(tile.k_blocks - Config::plan(params_).handover_blocks, first_block);
    const int handover_k = tile.is_last && pdl_ ? k_of<Config>(tile, handover_block) : -1;
    const int end_k = k_of<Config>(tile, tile.k_blocks);
#pragma unroll 1
    for (int k = k_of<Config>(tile, first_block); k < end_k; k += kBlockDepth, stage_.advance()) {
      if (k == handover_k) let_next_kernel_start(/*pdl=*/true);
      stage_.wait_until_empty();
      load_weights(boxes, *stage_, k);
      load_tokens(boxes, *stage_, k);
    }
  }

  /// The stage is full once the tokens have followed.
  OCTILE_DEVICE static void load_weights(const Boxes& boxes, Stage& stage, int k) {
    const int token_bytes = Config::kQuantizesTokens ? 0 : boxes.tokens.bytes();
    arrive_expecting(stage.full, token_bytes + boxes.weights.bytes());
    boxes.weights.load(Config::kSwapped ? stage.left : stage.right, k, stage.full);
  }
  OCTILE_DEVICE static void load_tokens(const Boxes& boxes, Stage& stage, int k) {
    if (Config::kQuantizesTokens) return;
    boxes.tokens.load(Config::kSwapped ? stage.right : stage.left, k, stage.full,
                      CachePolicy::kNormal);
  }

  const GemmParams& params_;
  bool pdl_;
  StageCursor<Stage> stage_;
};

/// A whole warp calls each of these.
struct TmaLoader {
  /// How often it arrives on a stage's `full` barrier. On a tile's `empty` one it arrives once.
  static constexpr int kStageArrivals = 1;

  /// While the barriers are being set up.
  template <class Config>
  OCTILE_DEVICE static void warm_up(const GemmParams& params) {
    const Descriptors& all = params.descriptors;
    if (elect_one()) {
      // Asking for a few maps that are not in use takes less time than finding that out.
      constexpr int kUsualBoxes = 2;
#pragma unroll
      for (int i = 0; i < kUsualBoxes; ++i) {
        prefetch_map(all.weight_maps[i]);
        if (!Config::kGathers) prefetch_map(all.token_maps[i]);
      }
      if (!Config::kSwapped) prefetch_map(all.output_map);
      if constexpr (!Config::kHasOneTile) {
#pragma unroll 1
        for (int i = kUsualBoxes; i < all.token_boxes.count; ++i) prefetch_map(all.token_maps[i]);
      }
    }
    __syncwarp();
  }

  /// Asks L2 for the start of a tile, less what `run` takes straight into stages, until `run` has
  /// taken over.
  template <class Config>
  OCTILE_DEVICE static void prefetch_weights(const GemmParams& params, const Tile& tile) {
    const WeightBoxes<Config, true> weights(params, tile);
    const bool is_guess = !Config::kHasOneTile && Config::groups(params).is_routed();
    const int first = is_guess ? 0 : early_loads<Config>(params);
    const int end = uniform(lesser(tile.k_blocks, Config::plan(params).prefetch_blocks));
    Timer timer;
#pragma unroll 1
    for (int block = first; block < end; ++block) {
      if (block >= params.pace.first_blocks) timer.sleep_for_further(params.pace.block_cycles);
      if (uniform(has_passed(header().loader_started, 0))) break;
      if (elect_one()) weights.prefetch(k_of<Config>(tile, block));
      __syncwarp();
    }
  }

  /// Fills a stage for each K block of each tile, and then lets the next kernel start.
  template <class Config>
  OCTILE_DEVICE static void run(const GemmParams& params, const Tiles<Config>& tiles, bool pdl) {
    const ClusterShape cluster = Config::plan(params).cluster;
    if (cluster.cols > 1) {
      cluster.rows > 1 ? StageFiller<Config, true, true>(params, pdl).run(tiles)
                       : StageFiller<Config, true, false>(params, pdl).run(tiles);
    } else {
      cluster.rows > 1 ? StageFiller<Config, false, true>(params, pdl).run(tiles)
                       : StageFiller<Config, false, false>(params, pdl).run(tiles);
    }
  }
};

}  // namespace octile::detail
