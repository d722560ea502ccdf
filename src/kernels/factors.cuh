// What a wgmma's dot products are multiplied by: for each, its row's scale times its column's.
#pragma once

#include "kernels/config.cuh"
#include "sm90/wgmma.cuh"

namespace octile::detail {

/// The scales of one stage that a thread keeps in registers.
template <class Config>
struct ThreadScales {
  static constexpr int kColumnRuns = Config::kScalePerColumn ? 1 : Config::Stage::kRightScales;

  float2 rows[Config::kSlabs];  // of the thread's two rows in each slab
  float column_runs[kColumnRuns];
};

/// When runs of columns share a scale.
template <class Config>
class BlockFactors {
 public:
  static constexpr bool kReadsStageLate = false;

  OCTILE_DEVICE BlockFactors(const typename Config::Stage& /*stage*/,
                             const ThreadScales<Config>& scales, int slab, int first_col) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float col_scale = scales.column_runs[first_col / kRunCols + run];
      factors_[2 * run] = scales.rows[slab].x * col_scale;
      factors_[2 * run + 1] = scales.rows[slab].y * col_scale;
    }
    pin(factors_);
  }

  /// The factor for `dots[i]`.
  OCTILE_DEVICE float operator[](int i) const {
    return factors_[2 * (i / 4 * 8 / kRunCols) + i / 2 % 2];
  }

 private:
  static constexpr int kRunCols = Config::kRowsPerRightScale;
  static constexpr int kRuns = ceil_div(Config::kMmaWidth, kRunCols);

  float factors_[2 * kRuns];
};

/// When every column has its own scale. A thread needs four for each 16 columns. As many
/// as registers allow are read while the wgmmas run, and the rest when their turn comes.
template <class Config>
class ColumnFactors {
  static constexpr int kQuads = Config::kMmaWidth / 16;
  static constexpr int kSpareRegisters = Config::kMathRegisters - Config::kMatrixRegisters - 24;
  static constexpr int kEarlyQuads = clamp(kSpareRegisters / 4, 1, kQuads);

 public:
  static constexpr bool kReadsStageLate = kEarlyQuads < kQuads;

  OCTILE_DEVICE ColumnFactors(const typename Config::Stage& stage,
                              const ThreadScales<Config>& scales, int slab, int first_col)
      : row_scales_(scales.rows[slab]),
        col_scales_(reinterpret_cast<const float4*>(stage.right_scales + first_col) +
                    lane_index() % 4) {
#pragma unroll
    for (int quad = 0; quad < kEarlyQuads; ++quad) early_[quad] = col_scales_[4 * quad];
  }

  OCTILE_DEVICE float operator[](int i) const {
    const int quad = i / 8;
    const float4 scales = quad < kEarlyQuads ? early_[quad] : col_scales_[4 * quad];
    // By scale_position, a quad holds columns c, c + 8, c + 1 and c + 9.
    const float col_scale = i % 8 < 4 ? (i % 2 == 0 ? scales.x : scales.z)  //
                                      : (i % 2 == 0 ? scales.y : scales.w);
    return (i / 2 % 2 == 0 ? row_scales_.x : row_scales_.y) * col_scale;
  }

 private:
  float2 row_scales_;
  const float4* col_scales_;
  float4 early_[kEarlyQuads];
};

}  // namespace octile::detail
