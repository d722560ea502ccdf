// The warp that puts each K block's scales into its stage. It copies them one by one, so they may
// lie in any strides, and no kernel has to rearrange them first.
#pragma once

#include "kernels/pipeline.cuh"

namespace octile::detail {

__device__ const float kUnitScale = 1.0F;

/// One lane's part in gathering an operand's scales for a tile: kCount of them, kStep rows apart.
/// Rows past the tile's edge keep stale scales, which meet only outputs that are never stored.
template <int kCount, int kStep>
class ScaleGather {
 public:
  OCTILE_DEVICE ScaleGather(const Scales& scales, const Tile& tile, int first_row, int rows)
      : scales_(scales), lane_rows_(rows - lane_index() * kStep) {
    const Matrix& values = scales.values;
    const int row = (first_row + lane_index() * kStep) >> scales.row_shift;
    const void* data = values.data != nullptr ? values.data : &kUnitScale;
    source_ = static_cast<const uint8_t*>(data) +
              values.offset(tile.group, row, tile.first_k_block) * scale_bytes();
    row_in_block_ = scales.row_shift == 0 ? 0 : (first_row + lane_index() * kStep) % kBlock;
    const bool crosses_blocks = scales.row_shift != 0 && first_row % kBlock + rows > kBlock;
    is_plain_ = values.dtype == DType::kFloat32 && (kCount <= kWarpSize || !crosses_blocks);
  }

  /// Whether this lane's scales are floats at equal distances, as `copy` needs.
  [[nodiscard]] OCTILE_DEVICE bool is_plain() const { return is_plain_; }

  /// Starts copying the next K block's scales.
  OCTILE_DEVICE void copy(float (&stage_scales)[kCount]) {
    const int64_t distance = scales_.row_shift == 0 ? scales_.values.row_stride * kRowsPerPass : 0;
    const auto* source = reinterpret_cast<const float*>(source_);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, source += distance) {
      if (pass * kRowsPerPass < lane_rows_) copy_async(stage_scales[position(pass)], source);
    }
    source_ += scales_.values.col_stride * sizeof(float);
  }

  /// The slower way, through registers, which takes any scales.
  OCTILE_DEVICE void convert(float (&stage_scales)[kCount]) {
#pragma unroll 1
    for (int pass = 0; pass * kRowsPerPass < lane_rows_; ++pass) {
      const int rows_on = (row_in_block_ + pass * kRowsPerPass) >> scales_.row_shift;
      const uint8_t* source = source_ + rows_on * scales_.values.row_stride * scale_bytes();
      stage_scales[position(pass)] =
          scale_bytes() == 1 ? decode_e8m0(*source) : *reinterpret_cast<const float*>(source);
    }
    source_ += scales_.values.col_stride * scale_bytes();
  }

  OCTILE_DEVICE void prefetch() const {
    if (lane_rows_ > 0) prefetch_to_l2(source_);
  }

 private:
  static constexpr int kPasses = ceil_div(kCount, kWarpSize);
  static constexpr int kRowsPerPass = kWarpSize * kStep;

  [[nodiscard]] OCTILE_DEVICE int scale_bytes() const {
    return scales_.values.dtype == DType::kFloat32 ? 4 : 1;
  }
  OCTILE_DEVICE static int position(int pass) {
    return pass * kWarpSize + (kStep == 1 ? scale_position(lane_index()) : lane_index());
  }

  const Scales& scales_;
  const uint8_t* source_;  // this lane's first scale in the current K block
  int lane_rows_;          // from that scale's row to the tile's edge
  int row_in_block_;
  bool is_plain_;
};

template <class Config>
class TileScales {
 public:
  using Stage = typename Config::Stage;

  OCTILE_DEVICE TileScales(const Binding& binding, const Tile& tile)
      : left_(gather<Left, Config::kSwapped>(binding, tile)),
        right_(gather<Right, !Config::kSwapped>(binding, tile)) {}

  /// Fills in the next `k_blocks` stages, and arrives on each when its scales are there.
  OCTILE_DEVICE void fill(StageCursor<Stage>& stage, int k_blocks) {
    if (left_.is_plain() && right_.is_plain()) {
      for_each_stage(stage, k_blocks, [&] {
        left_.copy(stage->left_scales);
        right_.copy(stage->right_scales);
        arrive_after_copies(stage->full);
      });
    } else {
      for_each_stage(stage, k_blocks, [&] {
        left_.convert(stage->left_scales);
        right_.convert(stage->right_scales);
        arrive(stage->full);
      });
    }
  }

  OCTILE_DEVICE void prefetch_weight_scales() const {
    Config::kSwapped ? left_.prefetch() : right_.prefetch();
  }

 private:
  using Left = ScaleGather<Stage::kLeftRows, 1>;
  using Right = ScaleGather<Stage::kRightScales, Config::kRowsPerRightScale>;

  template <class Gather, bool kWeights>
  OCTILE_DEVICE static Gather gather(const Binding& binding, const Tile& tile) {
    if (kWeights) return {binding.weight_scales, tile, tile.first_col, tile.cols};
    return {binding.token_scales, tile, tile.first_row, tile.rows};
  }

  template <class Fill>
  OCTILE_DEVICE static void for_each_stage(StageCursor<Stage>& stage, int k_blocks, Fill fill) {
#pragma unroll 1
    for (; k_blocks > 0; --k_blocks, stage.advance()) {
      stage.wait_until_empty();
      fill();
    }
  }

  Left left_;
  Right right_;
};

template <class Config>
OCTILE_DEVICE void load_scales(const GemmParams& params) {
  TileCursor tiles;
  StageCursor<typename Config::Stage> stage(params.shared);
  for (bool is_first = true;; is_first = false) {
    const Tile tile = tiles.front();
    if (!tile.exists()) break;
    tiles.pop_as_warp();
    TileScales<Config> scales(Config::binding(params, tile), tile);
    if (is_first) {
      if (tile.k_blocks > 0) scales.prefetch_weight_scales();
      wait_for_previous_kernel();
    }
    scales.fill(stage, tile.k_blocks);
  }
  wait_for_copies();
}

}  // namespace octile::detail
