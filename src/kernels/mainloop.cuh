// The K loop of a math warpgroup, for every kind of GEMM.
//
// Tensor cores add FP8 products with too few bits for a long K, and scales change every 128
// elements anyway. So each block's dot products start from zero, and ordinary FMAs scale them and
// add them to FP32 sums. Meanwhile another warpgroup has the tensor cores. Whatever lies between
// `wait_for_dots` and the next `start_dots` must fit in that group's turn, so all else is done
// while our own wgmmas run.
#pragma once

#include <cuda/std/type_traits>

#include "kernels/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace octile::detail {

/// The scales of one stage that a thread keeps in registers.
template <class Config>
struct ThreadScales {
  static constexpr int kColumnRuns = Config::kScalePerColumn ? 1 : Config::Stage::kRightScales;

  float2 rows[Config::kSlabs];  // of the thread's two rows in each slab
  float column_runs[kColumnRuns];
};

/// What one wgmma's dot products are multiplied by, when runs of columns share a scale.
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
  static constexpr int kRuns = Config::kMmaWidth / kRunCols;

  float factors_[2 * kRuns];
};

/// The same, when every column has its own scale. A thread needs four for each 16 columns. As many
/// as registers allow are read while the wgmmas run, and the rest when their turn comes.
template <class Config>
class ColumnFactors {
  static constexpr int kQuads = Config::kMmaWidth / 16;
  static constexpr int kSpareRegisters =
      Config::kMathRegisters - (Config::kSlabs * Config::kWidth + Config::kMmaWidth) / 2 - 24;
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

template <class Config>
class Mainloop {
 public:
  using Stage = typename Config::Stage;
  using Sums = typename Config::Sums;

  OCTILE_DEVICE Mainloop(const GemmParams& params, int warp)
      : stage_(params.shared),
        first_slab_row_(warp / kWarpsPerGroup * kSlabRows),
        left_(shared_base() + offsetof(Stage, left) + first_slab_row_ * kStageRowBytes),
        right_(shared_base() + offsetof(Stage, right)),
        row_scale_index_(Config::first_left_row(warp, 0) / 2 + lane_index() / 4),
        empty_barrier_(empty_barrier_for_lane(params.plan.cluster.sharers())) {}

  /// Adds the tile's product to `sums`. Slabs that hold no rows cost nothing.
  OCTILE_DEVICE void run(const Tile& tile, Sums& sums) {
    const int k_blocks = uniform(tile.k_blocks);
    const int rows = uniform(Config::left_rows(tile)) - first_slab_row_;
    if (Config::kSlabs > 1 && rows > Config::first_left_row(0, 1)) {
      multiply<Config::kSlabs>(k_blocks, sums);
    } else if (rows > 0) {
      multiply<1>(k_blocks, sums);
    } else {
      pass_stages_on(k_blocks);
    }
  }

 private:
  using Factors = cuda::std::conditional_t<Config::kScalePerColumn, ColumnFactors<Config>,
                                           BlockFactors<Config>>;
  static constexpr int kDots = Config::kMmaWidth / 2;
  static constexpr int kPieces = Config::kWidth / Config::kMmaWidth;

  template <int kSlabs>
  OCTILE_DEVICE void multiply(int k_blocks, Sums& sums) {
    while (k_blocks > 0) {
      stage_.wait_until_full();
#if VARIANT != 1
      read_scales<kSlabs>();
#endif
      // While the loads keep ahead, a block costs a single branch.
      bool next_is_full = false;
#pragma unroll 1
      do {
        next_is_full = multiply_stage<kSlabs>(sums);
      } while ((--k_blocks > 0) & next_is_full);
    }
  }

  /// Uses up a full stage. Returns whether the next one was seen to be full.
  template <int kSlabs>
  OCTILE_DEVICE bool multiply_stage(Sums& sums) {
    float dots[kDots];
    const Stage& stage = *stage_;
    const uint32_t offset = stage_.offset();
    bool next_is_full = false;
#pragma unroll
    for (int step = 0; step < kSlabs * kPieces; ++step) {
      const int slab = step / kPieces;
      const int row = Config::first_left_row(0, slab);
      const int col = step % kPieces * Config::kMmaWidth;
      const bool is_last = step == kSlabs * kPieces - 1;

#if VARIANT == 1
      if (step == 0) read_scales<kSlabs>();
#endif
      start_dots<Config::kOperands>(dots, left_ + offset + row * kStageRowBytes,
                                    right_ + offset + col * kStageRowBytes);
      const Factors factors(stage, scales_, slab, col);
      if (is_last) {
        stage_.advance();
        next_is_full = stage_.is_full();
#if VARIANT != 1
        if (next_is_full) read_scales<kSlabs>();
#endif
      }
      wait_for_dots(dots);

      if (is_last && !Factors::kReadsStageLate) release(offset);
#pragma unroll
      for (int i = 0; i < kDots; ++i) {
        float& sum = sums[slab][col / 2 + i];
        sum = add_block(sum, dots[i], factors[i]);
      }
      if (is_last && Factors::kReadsStageLate) release(offset);
    }
    return next_is_full;
  }

  OCTILE_DEVICE void pass_stages_on(int k_blocks) {
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stage_.advance()) {
      stage_.wait_until_full();
      release(stage_.offset());
    }
  }

  /// Only for a stage that is known to be full.
  template <int kSlabs>
  OCTILE_DEVICE void read_scales() {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const float* slab_scales = stage_->left_scales + Config::first_left_row(0, slab);
      scales_.rows[slab] = reinterpret_cast<const float2*>(slab_scales)[row_scale_index_];
    }
    if constexpr (!Config::kScalePerColumn) {
#pragma unroll
      for (int run = 0; run < Stage::kRightScales; ++run) {
        scales_.column_runs[run] = stage_->right_scales[run];
      }
    }
  }

  /// One lane for each CTA that loads into our stages has that CTA's barrier. The others have 0.
  OCTILE_DEVICE static uint32_t empty_barrier_for_lane(int sharers) {
    if (lane_index() >= sharers) return 0;
    return address_in_cta(shared_base() + offsetof(Stage, empty),
                          sharers > 1 ? lane_index() : cluster_rank());
  }

  /// Tells every CTA that loads into this stage that this warp has finished with it.
  OCTILE_DEVICE void release(uint32_t stage_offset) const {
    __syncwarp();
    if (empty_barrier_ != 0) arrive_remote(empty_barrier_ + stage_offset);
  }

  StageCursor<Stage> stage_;
  int first_slab_row_;
  // These three addresses lack the stage's offset.
  MatrixDescriptor left_;
  MatrixDescriptor right_;
  int row_scale_index_;
  uint32_t empty_barrier_;
  ThreadScales<Config> scales_;
};

}  // namespace octile::detail
