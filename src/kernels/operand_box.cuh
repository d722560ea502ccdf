// What TMA is asked for, to bring one K block of one operand of a tile.
#pragma once

#include "kernels/params.h"
#include "sm90/tma.cuh"

namespace octile::detail {

/// This CTA's box of one operand. CTAs that share the operand load a part each, for all.
template <bool kShared>
class OperandBox {
 public:
  template <int kRungs>
  OCTILE_DEVICE OperandBox(const CUtensorMap (&maps)[kRungs], const BoxLadder<kRungs>& ladder,
                           Sharing sharing, int group, int first_row, int rows)
      : group_(group * ladder.group_step), rank_mask_(sharing.rank_mask) {
    const int rung = ladder.rung_for(kShared ? ClusterShape::divide_up(rows, sharing.ctas) : rows);
    const int box_rows = ladder.box_rows[rung];
    map_ = &maps[rung];
    stage_row_ = kShared ? sharing.part * box_rows : 0;
    // A tile without rows loads a few all the same, which is cheaper than asking every time.
    row_ = rows > 0 ? first_row + stage_row_ : 0;
    bytes_ = (kShared ? sharing.ctas : 1) * box_rows * kStageRowBytes;
  }

  /// What arrives in each stage, whoever asks for it.
  [[nodiscard]] OCTILE_DEVICE int bytes() const { return bytes_; }
  [[nodiscard]] OCTILE_DEVICE const CUtensorMap& map() const { return *map_; }

  OCTILE_DEVICE void load(uint8_t (*stage_rows)[kStageRowBytes], int k, Barrier& full,
                          CachePolicy policy) const {
    if constexpr (kShared) {
      multicast_box(stage_rows[stage_row_], *map_, {k, row_, group_}, full, policy, rank_mask_);
    } else {
      load_box(stage_rows[0], *map_, {k, row_, group_}, full, policy);
    }
  }

  [[nodiscard]] OCTILE_DEVICE OperandBox moved_down(int rows) const {
    OperandBox moved = *this;
    moved.row_ += rows;
    return moved;
  }

  OCTILE_DEVICE void prefetch(int k, CachePolicy policy) const {
    prefetch_box(*map_, {k, row_, group_}, policy);
  }

 private:
  const CUtensorMap* map_;
  int group_;
  uint16_t rank_mask_;
  int row_;
  int stage_row_;
  int bytes_;
};

/// The same for the weights, of which a gated tile has two boxes.
template <class Config, bool kShared>
class WeightBoxes {
 public:
  OCTILE_DEVICE WeightBoxes(const GemmParams& params, const Tile& tile)
      : first_(Config::binding(params, tile).weight_maps,
               Config::binding(params, tile).weight_boxes,
               Config::plan(params).cluster.weight_sharing(cluster_rank()), tile.group,
               tile.first_col, tile.cols),
        rows_to_up_(params.groups.extent.cols),
        policy_(greater(tile.rows, 1) <= Config::plan(params).streaming_rows
                    ? CachePolicy::kEvictFirst
                    : CachePolicy::kNormal) {}

  [[nodiscard]] OCTILE_DEVICE int bytes() const { return Config::kParts * first_.bytes(); }
  [[nodiscard]] OCTILE_DEVICE const CUtensorMap& map() const { return first_.map(); }

  OCTILE_DEVICE void load(uint8_t (*stage_rows)[kStageRowBytes], int k, Barrier& full) const {
    first_.load(stage_rows, k, full, policy_);
    if (Config::kParts > 1) up().load(stage_rows + Config::kOutWidth, k, full, policy_);
  }

  OCTILE_DEVICE void prefetch(int k) const {
    first_.prefetch(k, policy_);
    if (Config::kParts > 1) up().prefetch(k, policy_);
  }

 private:
  [[nodiscard]] OCTILE_DEVICE OperandBox<kShared> up() const {
    return first_.moved_down(rows_to_up_);
  }

  OperandBox<kShared> first_;
  int rows_to_up_;
  CachePolicy policy_;
};

/// Where one of a tile's K blocks starts.
template <class Config>
OCTILE_DEVICE int k_of(const Tile& tile, int block) {
  return (tile.first_k_block + block) * k_per_stage(Config::kOperands);
}

/// How many K blocks of weights go straight into stages while the previous kernel ends.
template <class Config>
OCTILE_DEVICE int early_loads(const GemmParams& params) {
  if (!params.constant_weights) return 0;
  return lesser(Config::plan(params).prefetch_blocks, Config::shared(params).stages);
}

}  // namespace octile::detail
