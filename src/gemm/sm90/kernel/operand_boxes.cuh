// The boxes in which TMA loads a tile's operands. All but K is decided once for a tile.
#pragma once

#include "gemm/sm90/pipeline/config.cuh"
#include "sm90/tma.cuh"

namespace octile::detail {

/// This CTA's box of one operand. CTAs that share the operand load a part each, for all.
template <bool kShared>
class OperandBox {
 public:
  template <int kCapacity>
  OCTILE_DEVICE OperandBox(const CUtensorMap (&maps)[kCapacity], const BoxHeights<kCapacity>& boxes,
                           Sharing sharing, int group, int first_row, int rows,
                           int most_boxes = kCapacity)
      : group_(group * boxes.group_step), rank_mask_(sharing.rank_mask) {
    const int box = boxes.lowest_covering(
        kShared ? ClusterShape::divide_up(rows, sharing.ctas) : rows, most_boxes);
    const int box_rows = boxes.box_rows[box];
    box_ = box;
    map_ = &maps[box];
    stage_row_ = kShared ? sharing.part * box_rows : 0;
    // A tile without rows loads a few all the same, which is cheaper than asking every time.
    row_ = rows > 0 ? first_row + stage_row_ : 0;
    bytes_ = (kShared ? sharing.ctas : 1) * box_rows * kStageRowBytes;
  }

  /// What arrives in each stage, whoever asks for it.
  [[nodiscard]] OCTILE_DEVICE int bytes() const { return bytes_; }
  [[nodiscard]] OCTILE_DEVICE const CUtensorMap& map() const { return *map_; }
  /// In place of the constructor's, and with the same boxes.
  OCTILE_DEVICE void use_maps(const CUtensorMap* maps) { map_ = &maps[box_]; }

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

  OCTILE_DEVICE void prefetch(int k) const { prefetch_box(*map_, {k, row_, group_}); }

 private:
  const CUtensorMap* map_;
  int box_;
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
      : first_(Config::descriptors(params, tile).weight_maps,
               Config::descriptors(params, tile).weight_boxes,
               Config::plan(params).cluster.weight_sharing(cluster_rank()), tile.group,
               tile.first_col, tile.cols),
        rows_to_up_(params.groups.extent.cols),
        policy_(greater(tile.rows, 1) <= Config::plan(params).streaming_rows
                    ? CachePolicy::kEvictFirst
                    : CachePolicy::kNormal) {}

  [[nodiscard]] OCTILE_DEVICE int bytes() const { return Config::kParts * first_.bytes(); }
  [[nodiscard]] OCTILE_DEVICE const CUtensorMap& map() const { return first_.map(); }
  OCTILE_DEVICE void use_maps(const CUtensorMap* maps) { first_.use_maps(maps); }

  OCTILE_DEVICE void load(uint8_t (*stage_rows)[kStageRowBytes], int k, Barrier& full) const {
    first_.load(stage_rows, k, full, policy_);
    if (Config::kParts > 1) up().load(stage_rows + Config::kTileCols, k, full, policy_);
  }

  OCTILE_DEVICE void prefetch(int k) const {
    first_.prefetch(k);
    if (Config::kParts > 1) up().prefetch(k);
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

}  // namespace octile::detail
