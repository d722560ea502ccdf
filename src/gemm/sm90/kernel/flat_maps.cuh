// Lets the loader read flat groups where they lie, through the maps that setup/unflatten.cu has
// written for each. The rest of the kernel sees the same tiles as with padded operands.
#pragma once

#include "gemm/core/flat_groups.h"
#include "gemm/sm90/pipeline/params.h"
#include "sm90/grid.cuh"
#include "sm90/tma.cuh"

namespace octile::detail {

template <class Config>
class FlatMapCursor {
 public:
  /// For a whole warp. It asks what the set-up kernel asked, and so learns whether that one wrote
  /// maps or padded copies.
  OCTILE_DEVICE explicit FlatMapCursor(const GemmParams& params) : params_(params) {
    if (!kMayBeFlat || params.flat_maps.tokens == nullptr) return;
    wait_for_previous_kernel();
    has_maps_ = flat_groups_suit_tma<WarpLanes>(params.groups, params.flat_maps.total_k);
  }

  /// For the thread that loads. If the groups have maps, points `boxes` at those of the tile's.
  template <class Boxes>
  OCTILE_DEVICE void redirect(Tile& tile, Boxes& boxes) {
    if (!kMayBeFlat || !has_maps_) return;
    const Descriptors& padded = params_.descriptors;
    boxes.tokens.use_maps(maps_of(tile.group, params_.flat_maps.tokens, padded.token_boxes.count));
    boxes.weights.use_maps(
        maps_of(tile.group, params_.flat_maps.weights, padded.weight_boxes.count));
    acquired_group_ = tile.group;
    // Such a map starts at its group, and no plan splits the K of a group along K.
    tile.first_k_block = 0;
  }

 private:
  static constexpr bool kMayBeFlat = reads_flat_groups(Config::kShape);

  OCTILE_DEVICE const CUtensorMap* maps_of(int group, const CUtensorMap* all, int boxes) const {
    const int first = group * boxes;
    if (group != acquired_group_) {
#pragma unroll 1
      for (int box = 0; box < boxes; ++box) acquire_map(all[first + box]);
    }
    return all + first;
  }

  const GemmParams& params_;
  bool has_maps_ = false;
  int acquired_group_ = -1;  // acquiring again would only empty TMA's cache of the maps
};

}  // namespace octile::detail
