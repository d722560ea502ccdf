// What a stage's dot products are multiplied by: for each, its row's scale times its column's.
//
// Both kinds of Factors are used alike. `read_ahead` takes what it can from a full stage before the
// stage's turn comes. `prepare` runs while a wgmma does, and then `factor` serves that wgmma, even
// after `read_ahead` has moved on.
#pragma once

#include "kernels/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace octile::detail {

/// Where a thread's scales start in a stage.
struct ScalePositions {
  int left;
  int right;

  template <class Config>
  OCTILE_DEVICE static ScalePositions of(int warp) {
    return {opaque(scale_position(Config::first_left_row(warp, 0) + lane_index() / 4)),
            Config::first_right_row(warp) / Config::kRowsPerRightScale};
  }
};

/// The scales of a thread's two rows in one of its slabs. `position` is theirs in its first slab.
template <class Config>
OCTILE_DEVICE float2 read_row_scales(const typename Config::Stage& stage, int position, int slab) {
  return *reinterpret_cast<const float2*>(stage.left_scales + position +
                                          Config::first_left_row(0, slab));
}

/// When runs of columns share a scale.
template <class Config>
class BlockFactors {
 public:
  using Stage = typename Config::Stage;
  static constexpr bool kReadsStageLate = false;
  OCTILE_DEVICE explicit BlockFactors(int) {}
  OCTILE_DEVICE void pin_results() {}
  OCTILE_DEVICE void issue(uint32_t, int, int) {}

  template <int kSlabs>
  OCTILE_DEVICE void read_ahead(const Stage& stage, ScalePositions positions) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      rows_[slab] = read_row_scales<Config>(stage, positions.left, slab);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) runs_[run] = stage.right_scales[positions.right + run];
  }

  OCTILE_DEVICE void prepare(const Stage& /*stage*/, int slab, int first_col) {
#pragma unroll
    for (int run = 0; run < kRunsPerWgmma; ++run) {
      factors_[2 * run] = rows_[slab].x * runs_[first_col / kRunCols + run];
      factors_[2 * run + 1] = rows_[slab].y * runs_[first_col / kRunCols + run];
    }
    pin(factors_);
  }

  /// For `dots[i]`.
  [[nodiscard]] OCTILE_DEVICE float factor(int i) const {
    return factors_[2 * (i / 4 * 8 / kRunCols) + i / 2 % 2];
  }

 private:
  static constexpr int kRunCols = Config::kRowsPerRightScale;
  static constexpr int kRuns = Config::kWidth / kRunCols;
  static constexpr int kRunsPerWgmma = Config::kMmaWidth / kRunCols;

  float2 rows_[Config::kSlabs];
  float runs_[kRuns];
  float factors_[2 * kRunsPerWgmma];
};

/// When every column has its own scale. A thread needs four for each 16 columns. As many as
/// registers allow are read once for all slabs, and the rest when their turn comes.
template <class Config>
class ColumnFactors {
  static_assert(!Config::kSideBySide);
  static_assert(Config::kMmaWidth == Config::kWidth || Config::kSlabs == 1);
  static constexpr int kQuads = Config::kMmaWidth / 16;
  static constexpr int kSpareRegisters =
      Config::kMathRegisters - (Config::kSlabs * Config::kWidth + Config::kMmaWidth) / 2 - 24;
  static constexpr int kEarlyQuads = clamp(kSpareRegisters / 4, 1, kQuads);

 public:
  using Stage = typename Config::Stage;
  static constexpr bool kReadsStageLate = kEarlyQuads < kQuads;
  OCTILE_DEVICE explicit ColumnFactors(int) {}
  OCTILE_DEVICE void pin_results() {}
  OCTILE_DEVICE void issue(uint32_t, int, int) {}

  template <int kSlabs>
  OCTILE_DEVICE void read_ahead(const Stage& stage, ScalePositions positions) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      rows_[slab] = read_row_scales<Config>(stage, positions.left, slab);
  }

  OCTILE_DEVICE void prepare(const Stage& stage, int slab, int first_col) {
    slab_rows_ = rows_[slab];
    if (slab > 0) return;
    quads_ = reinterpret_cast<const float4*>(stage.right_scales + first_col) + lane_index() % 4;
#pragma unroll
    for (int quad = 0; quad < kEarlyQuads; ++quad) early_[quad] = quads_[4 * quad];
  }

  [[nodiscard]] OCTILE_DEVICE float factor(int i) const {
    const int quad = i / 8;
    const float4 scales = quad < kEarlyQuads ? early_[quad] : quads_[4 * quad];
    // By scale_position, a quad holds columns c, c + 8, c + 1 and c + 9.
    const float col_scale = i % 8 < 4 ? (i % 2 == 0 ? scales.x : scales.z)  //
                                      : (i % 2 == 0 ? scales.y : scales.w);
    return (i / 2 % 2 == 0 ? slab_rows_.x : slab_rows_.y) * col_scale;
  }

 private:
  float2 rows_[Config::kSlabs];
  float2 slab_rows_;
  const float4* quads_;
  float4 early_[kEarlyQuads];
};

template <class Config>
class OuterFactors {
 public:
  using Stage = typename Config::Stage;
  static constexpr bool kReadsStageLate = false;

  OCTILE_DEVICE explicit OuterFactors(int first_row)
      : left_(shared_base() + offsetof(Stage, left_scales) + first_row * sizeof(ScaleTerms)),
        right_(shared_base() + offsetof(Stage, right_scales)) {}

  template <int kSlabs>
  OCTILE_DEVICE void read_ahead(const Stage&, ScalePositions) {}
  OCTILE_DEVICE void prepare(const Stage&, int, int) {}
  OCTILE_DEVICE void pin_results() { pin(factors_); }
  OCTILE_DEVICE void issue(uint32_t offset, int row, int col) {
    wgmma<Config::kMmaWidth, DType::kFloat32>(
        factors_, (left_ + offset + row * sizeof(ScaleTerms)).of_repeated_rows(),
        (right_ + offset + col * sizeof(ScaleTerms)).of_repeated_rows(), 0);
  }
  [[nodiscard]] OCTILE_DEVICE float factor(int i) const { return factors_[i]; }

 private:
  MatrixDescriptor left_;
  MatrixDescriptor right_;
  float factors_[Config::kMmaWidth / 2];
};

}  // namespace octile::detail
