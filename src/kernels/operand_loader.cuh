// The thread that fills stages with tokens and weights, through TMA.
#pragma once

#include "kernels/pipeline.cuh"
#include "sm90/tma.cuh"

namespace octile::detail {

/// The boxes that cover one operand's rows of a tile. A pair of CTAs that share the operand issue
/// every other box each, for both.
class BoxList {
 public:
  OCTILE_DEVICE BoxList(const OperandMaps& maps, const OperandBoxes& boxes, int group,
                        int first_row, int rows, bool shared)
      : maps_(maps),
        boxes_(boxes),
        group_(group * boxes.group_step),
        first_row_(first_row),
        shared_(shared) {
    const int tail_limit = lesser(OperandMaps::kMaxTailBoxes * boxes.tail_rows, boxes.box_rows - 1);
    while (rows - box_end_ > tail_limit) box_end_ += boxes.box_rows;
    for (end_ = box_end_; end_ < rows;) end_ += boxes.tail_rows;
  }

  /// What arrives in each stage, whoever asks for it.
  [[nodiscard]] OCTILE_DEVICE int bytes() const { return end_ * kStageRowBytes; }

  OCTILE_DEVICE void load(uint8_t (*stage_rows)[kStageRowBytes], int k, Barrier& full,
                          CachePolicy policy) const {
    for_each_own_box([&](const CUtensorMap& map, int row) {
      const BoxOrigin origin{k, first_row_ + row, group_};
      if (shared_) {
        load_box_for_pair(stage_rows[row], map, origin, full, policy);
      } else {
        load_box(stage_rows[row], map, origin, full, policy);
      }
    });
  }

  OCTILE_DEVICE void prefetch(int k) const {
    for_each_own_box([&](const CUtensorMap& map, int row) {
      prefetch_box(map, {k, first_row_ + row, group_});
    });
  }

 private:
  template <class Visit>
  OCTILE_DEVICE void for_each_own_box(Visit visit) const {
    bool mine = !shared_ || cluster_rank() == 0;
#pragma unroll 1
    for (int row = 0; row < end_; mine ^= shared_) {
      const bool whole = row < box_end_;
      if (mine) visit(whole ? maps_.box : maps_.tail, row);
      row += whole ? boxes_.box_rows : boxes_.tail_rows;
    }
  }

  const OperandMaps& maps_;
  OperandBoxes boxes_;
  int group_;
  int first_row_;
  bool shared_;
  int box_end_ = 0;  // whole boxes reach to this row, and tail boxes from there to `end_`
  int end_ = 0;
};

/// Loads one tile's K blocks.
template <class Config>
class TileLoader {
 public:
  using Stage = typename Config::Stage;

  OCTILE_DEVICE TileLoader(const GemmParams& params, const Binding& binding, const Tile& tile)
      : tokens_(binding.token_maps, binding.token_boxes, tile.group, tile.first_row, tile.rows,
                params.plan.cluster.cols > 1),
        weights_(binding.weight_maps, binding.weight_boxes, tile.group, tile.first_col, tile.cols,
                 params.plan.cluster.rows > 1),
        first_k_block_(tile.first_k_block),
        weight_policy_(params.plan.stream_weights != 0 ? CachePolicy::kEvictFirst
                                                       : CachePolicy::kNormal) {}

  /// The stage is full once the tokens have followed.
  OCTILE_DEVICE void load_weights(Stage& stage, int block) const {
    arrive_expecting(stage.full, tokens_.bytes() + weights_.bytes());
    weights_.load(Config::kSwapped ? stage.left : stage.right, k(block), stage.full,
                  weight_policy_);
  }
  OCTILE_DEVICE void load_tokens(Stage& stage, int block) const {
    tokens_.load(Config::kSwapped ? stage.right : stage.left, k(block), stage.full,
                 CachePolicy::kNormal);
  }
  OCTILE_DEVICE void prefetch_weights(int block) const { weights_.prefetch(k(block)); }

 private:
  [[nodiscard]] OCTILE_DEVICE int k(int block) const {
    return (first_k_block_ + block) * k_per_stage(Config::kOperands);
  }

  BoxList tokens_;
  BoxList weights_;
  int first_k_block_;
  CachePolicy weight_policy_;
};

/// Called by one whole warp.
OCTILE_DEVICE void prefetch_maps(const Binding& binding) {
  if (!elect_one()) return;
  prefetch_map(binding.weight_maps.box);
  prefetch_map(binding.weight_maps.tail);
  prefetch_map(binding.token_maps.box);
  prefetch_map(binding.token_maps.tail);
  if (binding.has_output_map) prefetch_map(binding.output_map);
}

/// Keeps memory busy while the previous kernel ends. Prefetching to L2 is always safe, since L2
/// sees that kernel's writes. Loading is safe only for weights promised to be constant.
/// Returns how many stages already have their weights on the way.
template <class Config>
OCTILE_DEVICE int start_weights_early(const GemmParams& params, const Tile& tile) {
  if (params.groups.is_routed() || !tile.exists()) return 0;
  const TileLoader<Config> loader(params, params.binding, tile);
  const int loaded = params.constant_weights ? lesser(tile.k_blocks, params.shared.stages) : 0;
  StageCursor<typename Config::Stage> stage(params.shared);
#pragma unroll 1
  for (int block = 0; block < loaded; ++block, stage.advance()) loader.load_weights(*stage, block);
#pragma unroll 1
  for (int block = loaded; block < lesser(tile.k_blocks, params.plan.prefetch_blocks); ++block) {
    loader.prefetch_weights(block);
  }
  return loaded;
}

template <class Config>
OCTILE_DEVICE void load_operands(const GemmParams& params) {
  TileCursor tiles;
  StageCursor<typename Config::Stage> stage(params.shared);
  int started_early = start_weights_early<Config>(params, tiles.front());
  wait_for_previous_kernel();

  int acquired_group = -1;
  for (Tile tile; (tile = tiles.front()).exists();) {
    tiles.pop();
    const Binding& binding = Config::binding(params, tile);
    if (Config::kIsList && tile.group != acquired_group) {
      for (const OperandMaps* maps : {&binding.token_maps, &binding.weight_maps}) {
        acquire_map(maps->box);
        acquire_map(maps->tail);
      }
      acquired_group = tile.group;
    }
    const TileLoader<Config> loader(params, binding, tile);
    const int handover =
        tile.is_last ? greater(tile.k_blocks - params.plan.handover_blocks, 0) : -1;
#pragma unroll 1
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance()) {
      if (block == handover) let_next_kernel_start();
      if (block >= started_early) {
        stage.wait_until_empty();
        loader.load_weights(*stage, block);
      }
      loader.load_tokens(*stage, block);
    }
    started_early = 0;
  }
  let_next_kernel_start();

  // The partner still has to arrive on our `empty` barriers, so this CTA must outlive that.
  if (params.plan.cluster.sharers() > 1) {
#pragma unroll 1
    for (int i = 0; i < params.shared.stages; ++i, stage.advance()) stage.wait_until_empty();
  }
}

}  // namespace octile::detail
