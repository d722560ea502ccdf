// What a stage's dot products are multiplied by: for each, its row's scale times its column's.
//
// All kinds of Factors are used alike. `read_ahead` takes what it can from a full stage before the
// stage's turn comes. `issue` adds to a step's wgmmas, and `prepare` runs while they do. Then
// `factor` serves that step, even after `read_ahead` has moved on.
#pragma once

#include <cuda/std/type_traits>

#include "gemm/sm90/pipeline/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace octile::detail {

/// What the kinds that multiply scales in registers have in common.
template <class Config>
class RowScales {
 public:
  OCTILE_DEVICE explicit RowScales(int warp)
      : position_(opaque(scale_position(Config::first_left_row(warp, 0) + lane_index() / 4))) {}

  template <int kSlabs>
  OCTILE_DEVICE void read_ahead(const typename Config::Stage& stage) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const float* scales = stage.left_scales + position_ + Config::first_left_row(0, slab);
      rows_[slab] = *reinterpret_cast<const float2*>(scales);
    }
  }

  OCTILE_DEVICE void issue(uint32_t /*stage_offset*/, int /*row*/, int /*col*/) {}
  OCTILE_DEVICE void pin_results() {}

 protected:
  /// The scales of this thread's two rows.
  [[nodiscard]] OCTILE_DEVICE float2 rows(int slab) const { return rows_[slab]; }

 private:
  int position_;
  float2 rows_[Config::kSlabs];
};

/// When runs of columns share a scale.
template <class Config>
class BlockFactors : public RowScales<Config> {
 public:
  using Stage = typename Config::Stage;
  static constexpr bool kReadsStageLate = false;

  OCTILE_DEVICE BlockFactors(const GemmParams& /*params*/, int warp)
      : RowScales<Config>(warp), first_run_(Config::first_right_row(warp) / kRunCols) {}

  template <int kSlabs>
  OCTILE_DEVICE void read_ahead(const Stage& stage) {
    RowScales<Config>::template read_ahead<kSlabs>(stage);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) runs_[run] = stage.right_scales[first_run_ + run];
  }

  OCTILE_DEVICE void prepare(const Stage& /*stage*/, int slab, int first_col) {
#pragma unroll
    for (int run = 0; run < kRunsPerWgmma; ++run) {
      factors_[2 * run] = this->rows(slab).x * runs_[first_col / kRunCols + run];
      factors_[2 * run + 1] = this->rows(slab).y * runs_[first_col / kRunCols + run];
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

  int first_run_;
  float runs_[kRuns];
  float factors_[2 * kRunsPerWgmma];
};

/// For a tile of gate and up with short runs, whose scales would not all fit in registers. The gate
/// starts on a block, so its columns share one scale. Up may start inside a block, and then changes
/// from that block's scale to the next one's at some run.
template <class Config>
class TwoPartFactors : public RowScales<Config> {
  static_assert(Config::kMmaWidth == kBlock && Config::kSlabs == 1);
  static constexpr int kRunCols = Config::kRowsPerRightScale;
  static constexpr int kRuns = kBlock / kRunCols;

 public:
  using Stage = typename Config::Stage;
  static constexpr bool kReadsStageLate = false;

  OCTILE_DEVICE TwoPartFactors(const GemmParams& params, int warp)
      : RowScales<Config>(warp),
        change_run_(-params.activation.up_scale_row / kRunCols & (kRuns - 1)) {}

  template <int kSlabs>
  OCTILE_DEVICE void read_ahead(const Stage& stage) {
    RowScales<Config>::template read_ahead<kSlabs>(stage);
    gate_ = stage.right_scales[0];
    up_ = {stage.right_scales[kRuns], stage.right_scales[kRuns + change_run_]};
  }

  OCTILE_DEVICE void prepare(const Stage& /*stage*/, int slab, int first_col) {
    is_gate_ = first_col == 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (is_gate_ && run > 0) continue;
      const float scale = is_gate_ ? gate_ : run == 0 || run < change_run_ ? up_.x : up_.y;
      factors_[run][0] = this->rows(slab).x * scale;
      factors_[run][1] = this->rows(slab).y * scale;
      pin(factors_[run]);
    }
  }

  [[nodiscard]] OCTILE_DEVICE float factor(int i) const {
    return is_gate_ ? factors_[0][i / 2 % 2] : factors_[i / 4 * 8 / kRunCols][i / 2 % 2];
  }

 private:
  int change_run_;        // 0 if up starts on a block
  bool is_gate_ = false;  // in this step; a constant once the steps are unrolled
  float gate_;
  float2 up_;
  float factors_[kRuns][2];  // for the thread's two rows
};

/// When every column has its own scale. A thread needs four for each 16 columns. As many as
/// registers allow are read once for all slabs, and the rest when their turn comes.
template <class Config>
class ColumnFactors : public RowScales<Config> {
  static_assert(!Config::kSideBySide);
  static_assert(Config::kMmaWidth == Config::kWidth || Config::kSlabs == 1);
  static constexpr int kQuads = Config::kMmaWidth / 16;
  static constexpr int kSpareRegisters =
      Config::kMathRegisters - (Config::kSlabs * Config::kWidth + Config::kMmaWidth) / 2 - 24;
  static constexpr int kEarlyQuads = clamp(kSpareRegisters / 4, 1, kQuads);

 public:
  using Stage = typename Config::Stage;
  static constexpr bool kReadsStageLate = kEarlyQuads < kQuads;

  OCTILE_DEVICE ColumnFactors(const GemmParams& /*params*/, int warp) : RowScales<Config>(warp) {}

  OCTILE_DEVICE void prepare(const Stage& stage, int slab, int first_col) {
    slab_rows_ = this->rows(slab);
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
  float2 slab_rows_;
  const float4* quads_;
  float4 early_[kEarlyQuads];
};

/// The same, but one more wgmma makes the outer product of the two sides' ScaleTerms. A multiply
/// for every sum would take longer, since the register file has no ports to spare for it.
template <class Config>
class OuterFactors {
  static_assert(!Config::kSideBySide);

 public:
  using Stage = typename Config::Stage;
  static constexpr bool kReadsStageLate = false;

  OCTILE_DEVICE OuterFactors(const GemmParams& /*params*/, int warp)
      : left_(shared_base() + offsetof(Stage, left_scales) +
              Config::first_warpgroup_row(warp) * sizeof(ScaleTerms)),
        right_(shared_base() + offsetof(Stage, right_scales)) {}

  template <int kSlabs>
  OCTILE_DEVICE void read_ahead(const Stage& /*stage*/) {}
  OCTILE_DEVICE void prepare(const Stage& /*stage*/, int /*slab*/, int /*first_col*/) {}

  OCTILE_DEVICE void issue(uint32_t stage_offset, int row, int col) {
    issue_outer_product(factors_, left_ + stage_offset + row * sizeof(ScaleTerms),
                        right_ + stage_offset + col * sizeof(ScaleTerms));
  }
  OCTILE_DEVICE void pin_results() { pin(factors_); }

  [[nodiscard]] OCTILE_DEVICE float factor(int i) const { return factors_[i]; }

 private:
  MatrixDescriptor left_;
  MatrixDescriptor right_;
  float factors_[Config::kMmaWidth / 2];
};

template <class Config>
using Factors = cuda::std::conditional_t<
    Config::kIsOuter, OuterFactors<Config>,
    cuda::std::conditional_t<
        Config::kReadsColumnScales, ColumnFactors<Config>,
        cuda::std::conditional_t<Config::kHasShortScaleRuns, TwoPartFactors<Config>,
                                 BlockFactors<Config>>>>;

}  // namespace octile::detail
