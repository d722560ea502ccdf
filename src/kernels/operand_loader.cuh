// The thread that fills stages with tokens and weights, through TMA.
//
// A lone thread takes a dozen cycles over each dependent instruction, and a small tile uses up a K
// block in a few hundred. So everything is decided once for a tile, and a block costs one wait and
// one box for each operand.
#pragma once

#include "kernels/operand_box.cuh"
#include "kernels/pipeline.cuh"

namespace octile::detail {

template <class Config, bool kSharesTokens, bool kSharesWeights>
class OperandLoader {
 public:
  OCTILE_DEVICE OperandLoader(const GemmParams& params, bool pdl)
      : params_(params), pdl_(pdl), stage_(Config::shared(params)) {}

  OCTILE_DEVICE void run() {
    TileCursor tiles;
    for (bool is_first = true;; is_first = false) {
      const Tile tile = tiles.front();
      if (!tile.exists()) break;
      tiles.pop();
      const Boxes boxes(params_, tile);
      if (Config::kIsList) boxes.acquire_maps();
      load_tile(tile, boxes, is_first ? start_up(tile, boxes) : 0);
    }
    wait_for_previous_kernel();
    let_next_kernel_start(pdl_);

    // Partners still have to arrive on our `empty` barriers, so this CTA must outlive that.
    if (kSharesTokens || kSharesWeights) {
#pragma unroll 1
      for (int i = 0; i < Config::shared(params_).stages; ++i, stage_.advance())
        stage_.wait_until_empty();
    }
  }

 private:
  using Stage = typename Config::Stage;
  static constexpr int kBlockDepth = k_per_stage(Config::kOperands);

  struct Boxes {
    OperandBox<kSharesTokens> tokens;
    WeightBoxes<Config, kSharesWeights> weights;

    OCTILE_DEVICE Boxes(const GemmParams& params, const Tile& tile)
        : tokens(Config::binding(params, tile).token_maps,
                 Config::binding(params, tile).token_boxes,
                 Config::plan(params).cluster.token_sharing(cluster_rank()), tile.group,
                 tile.first_row, tile.rows),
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
    arrive_expecting(stage.full, boxes.tokens.bytes() + boxes.weights.bytes());
    boxes.weights.load(Config::kSwapped ? stage.left : stage.right, k, stage.full);
  }
  OCTILE_DEVICE static void load_tokens(const Boxes& boxes, Stage& stage, int k) {
    boxes.tokens.load(Config::kSwapped ? stage.right : stage.left, k, stage.full,
                      CachePolicy::kNormal);
  }

  const GemmParams& params_;
  bool pdl_;
  StageCursor<Stage> stage_;
};

template <class Config>
OCTILE_DEVICE void load_operands(const GemmParams& params, bool pdl) {
  wait_for_cluster_headers();
  if (!elect_one()) return;
  const ClusterShape cluster = Config::plan(params).cluster;
  if (cluster.cols > 1) {
    cluster.rows > 1 ? OperandLoader<Config, true, true>(params, pdl).run()
                     : OperandLoader<Config, true, false>(params, pdl).run();
  } else {
    cluster.rows > 1 ? OperandLoader<Config, false, true>(params, pdl).run()
                     : OperandLoader<Config, false, false>(params, pdl).run();
  }
}

}  // namespace octile::detail
