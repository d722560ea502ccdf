// The K loop of a math warpgroup, for every kind of GEMM.
//
// Tensor cores add FP8 products with too few bits for a long K, and scales change every 128
// elements anyway. So each block's dot products start from zero, and ordinary FMAs scale them and
// add them to FP32 sums. Meanwhile another warpgroup has the tensor cores. Whatever lies between
// `wait_for_wgmmas` and the next `start_wgmmas` must fit in that group's turn, so all else is done
// while our own wgmmas run.
#pragma once

#include "gemm/sm90/kernel/factors.cuh"
#include "gemm/sm90/pipeline/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace octile::detail {

template <class Config>
class Mainloop {
 public:
  using Stage = typename Config::Stage;
  using Sums = typename Config::Sums;

  OCTILE_DEVICE Mainloop(const GemmParams& params, int warp)
      : stage_(Config::shared(params)),
        first_slab_row_(Config::first_warpgroup_row(warp)),
        left_(shared_base() + offsetof(Stage, left) + first_slab_row_ * kStageRowBytes),
        right_(shared_base() + offsetof(Stage, right) +
               Config::first_right_row(warp) * kStageRowBytes),
        empty_barrier_(empty_barrier_for_lane(Config::plan(params).cluster.sharers())),
        factors_(params, warp) {}

  /// Sets `sums` to the product of this warpgroup's share of a tile. Slabs that hold no rows cost
  /// nothing, and are not set.
  OCTILE_DEVICE void run(const Tile& tile, Sums& sums) {
    const int k_blocks = Config::k_blocks(tile);
    const int rows = uniform(Config::left_rows(tile)) - first_slab_row_;
    if (k_blocks == 0) {
      clear(sums);
    } else if (rows <= 0) {
      pass_stages_on(k_blocks);
    } else {
      multiply_slabs_in_use<Config::kSlabs>(rows, k_blocks, sums);
    }
  }

 private:
  static constexpr int kDots = Config::kMmaWidth / 2;
  static constexpr int kPieces = Config::kWidth / Config::kMmaWidth;

  template <int kSlabs>
  OCTILE_DEVICE void multiply_slabs_in_use(int rows, int k_blocks, Sums& sums) {
    if constexpr (kSlabs > 1 && !Config::kSwapped) {
      const bool last_is_empty = rows <= Config::first_left_row(0, kSlabs - 1);
      if (last_is_empty) return multiply_slabs_in_use<kSlabs - 1>(rows, k_blocks, sums);
    }
    multiply<kSlabs>(k_blocks, sums);
  }

  template <int kSlabs>
  OCTILE_DEVICE void multiply(int k_blocks, Sums& sums) {
    wait_for_stage<kSlabs>();
    // The first block overwrites the sums, which saves clearing them.
    bool next_is_full = multiply_stage<kSlabs, /*kIsFirst=*/true>(sums);
    for (--k_blocks; k_blocks > 0;) {
      if (!next_is_full) wait_for_stage<kSlabs>();
      // While the loads keep ahead, a block costs a single branch.
#pragma unroll 1
      do {
        next_is_full = multiply_stage<kSlabs, /*kIsFirst=*/false>(sums);
      } while ((--k_blocks > 0) & next_is_full);
    }
  }

  /// Uses up a full stage, a wgmma's worth at a time. Returns whether the next was seen to be full,
  /// in which case its scales have been read.
  template <int kSlabs, bool kIsFirst>
  OCTILE_DEVICE bool multiply_stage(Sums& sums) {
    const Stage& stage = *stage_;
    const uint32_t offset = stage_.offset();
    bool next_is_full = false;
    float dots[kDots];
    // Unlike TMA's, a loader's own copies are not ordered with the wgmmas' reads.
    if (Config::kGathers) fence_shared_for_async_reads();
#pragma unroll
    for (int step = 0; step < kSlabs * kPieces; ++step) {
      const int slab = step / kPieces;
      const int row = Config::first_left_row(0, slab);
      const int col = step % kPieces * Config::kMmaWidth;
      const bool is_last = step == kSlabs * kPieces - 1;

      pin(dots);
      factors_.pin_results();
      start_wgmmas([&] {
        issue_dots<Config::kOperands>(dots, left_ + offset + row * kStageRowBytes,
                                      right_ + offset + col * kStageRowBytes);
        factors_.issue(offset, row, col);
      });
      if (step == 0) stage_.advance();
      // ptxas moves no load across a poll of a barrier. So polling at every step also keeps it from
      // moving the loads of column scales in among the wgmmas.
      if (is_last || Config::kReadsColumnScales) next_is_full = stage_.is_full();
      factors_.prepare(stage, slab, col);
      if (is_last && next_is_full) factors_.template read_ahead<kSlabs>(*stage_);
      wait_for_wgmmas();
      pin(dots);
      factors_.pin_results();

      if (is_last && !Factors<Config>::kReadsStageLate) release(offset);
#pragma unroll
      for (int i = 0; i < kDots; ++i) {
        float& sum = sums[slab][col / 2 + i];
        sum = add_block(kIsFirst ? 0.0F : sum, dots[i], factors_.factor(i));
      }
    }
    if (Factors<Config>::kReadsStageLate) release(offset);
    return next_is_full;
  }

  template <int kSlabs>
  OCTILE_DEVICE void wait_for_stage() {
    stage_.wait_until_full();
    factors_.template read_ahead<kSlabs>(*stage_);
  }

  OCTILE_DEVICE void pass_stages_on(int k_blocks) {
#pragma unroll 1
    for (int block = 0; block < k_blocks; ++block, stage_.advance()) {
      stage_.wait_until_full();
      release(stage_.offset());
    }
  }

  OCTILE_DEVICE static void clear(Sums& sums) {
#pragma unroll
    for (auto& slab : sums) {
#pragma unroll
      for (float& sum : slab) sum = 0.0F;
      pin(slab);  // or the zeroing is hoisted into every tile's path
    }
  }

  /// One lane for each CTA that keeps in step with ours has that CTA's barrier. The others have 0.
  OCTILE_DEVICE static uint32_t empty_barrier_for_lane(int sharers) {
    if (lane_index() >= sharers) return 0;
    const int first_sharer = cluster_rank() & -sharers;
    return address_in_cta(shared_base() + offsetof(Stage, empty), first_sharer + lane_index());
  }

  /// Tells all those CTAs, any of which may load into this stage, that this warp has finished with
  /// it.
  OCTILE_DEVICE void release(uint32_t stage_offset) const {
    __syncwarp();
    if (empty_barrier_ != 0) arrive_remote(empty_barrier_ + stage_offset);
  }

  StageCursor<Stage> stage_;
  int first_slab_row_;  // this warpgroup's, in the left operand
  // These three addresses lack the stage's offset.
  MatrixDescriptor left_;
  MatrixDescriptor right_;
  uint32_t empty_barrier_;
  Factors<Config> factors_;
};

}  // namespace octile::detail
