// What a GEMM kernel keeps in shared memory:
//
//     | Header | Stage ... Stage | split-K inboxes | output slots of each math warp |
//
// The planner budgets with the sizes of these same structs.
#pragma once

#include <array>
#include <utility>

#include "gemm/core/kernel_table.h"
#include "gemm/core/problem.h"
#include "sm90/shared_memory.h"

namespace octile::detail {

static_assert(kStageRowBytes == kSwizzleRowBytes);

inline constexpr int kMaxStages = 32;
inline constexpr int kMaxMathWarps = 12;

struct alignas(16) TileSlot {
  Tile tile;
  Barrier full;   // the feeder has written `tile`
  Barrier empty;  // every other role is done with `tile`
};

struct alignas(kSwizzleBytes) Header {
  static constexpr int kTileSlots = 8;

  TileSlot tiles[kTileSlots];
  Barrier
      loader_started;  // the previous kernel has ended, and prefetching would only be in the way
  Barrier output_slots_empty;         // with kForFeeder: the feeder has stored the previous tile
  Barrier inbox_full[kMaxMathWarps];  // the other CTAs' sums have reached this warp's inbox
};

/// A scale as four TF32 values. The dot product of a left and a right one is the scales' product.
struct alignas(16) ScaleTerms {
  float terms[4];
};

template <Layout kLayout>
struct StagedScale {
  using Type = float;
};
template <>
struct StagedScale<Layout::kOuter> {
  using Type = ScaleTerms;
};

/// One K block of a tile.
template <int kKernel>
struct alignas(kSwizzleBytes) Stage {
  static constexpr int kLeftRows = kKernels[kKernel].left_rows();
  static constexpr int kRightRows = kKernels[kKernel].right_rows();
  static constexpr int kRightScales = kRightRows / kKernels[kKernel].rows_per_right_scale();
  using Scale = typename StagedScale<kKernels[kKernel].layout>::Type;

  uint8_t left[kLeftRows][kStageRowBytes];
  uint8_t right[kRightRows][kStageRowBytes];
  Scale left_scales[kLeftRows];
  Scale right_scales[kRightScales];
  Barrier full;   // both operands and their scales have landed
  Barrier empty;  // every math warp, in every CTA that shares the loads, has read them

  static_assert(kKernels[kKernel].slots_per_tile() * kSlabRows <= kLeftRows + kRightRows,
                "a warpgroup's output must fit in place of a stage's operands");
};

/// Per-row scales are stored so that rows r and r + 8, which one thread needs, are neighbours.
OCTILE_PORTABLE constexpr int scale_position(int row) {
  return (row & ~15) + (row & 7) * 2 + (row >> 3 & 1);
}

/// A piece of one warp's output on its way to global memory: 16 rows of 128 bytes, swizzled.
struct alignas(kSwizzleBytes) OutputSlot {
  static constexpr int kRowBytes = 128;

  uint8_t bytes[kWarpRows][kRowBytes];
};

inline constexpr auto kStageBytes = []<int... kKernel>(std::integer_sequence<int, kKernel...>) {
  return std::array{int{sizeof(Stage<kKernel>)}...};
}(std::make_integer_sequence<int, kKernelCount>{});

/// Where a math warp's output waits for TMA.
enum class OutputBuffer : int {
  kOneSlot,    // takes the least memory; the warp waits for each chunk to drain
  kWholeTile,  // with output of up to 16 bits, the warp waits only for TMA to take its requests
  kInStages,   // as large, and free, but only for a CTA that has a single tile
  kForFeeder,  // as kWholeTile, but the feeder makes the requests, and the warp moves on at once
};

struct SharedLayout {
  int stages;
  // In bytes.
  int stages_end;
  int outputs_begin;
  int warpgroup_output_stride;
  int warp_output_stride;
  int total_bytes;
};

constexpr SharedLayout shared_layout(int kernel, int stages, OutputBuffer buffer, int k_splits) {
  const KernelShape& shape = kKernels[kernel];
  const int stages_end = int{sizeof(Header)} + stages * kStageBytes[kernel];
  const int warp_sum_bytes = shape.sums_per_thread() * kWarpSize * int{sizeof(float)};
  const int inboxes = ceil_div(shape.math_warps(), shape.output_owners(k_splits));
  const int inboxes_end = stages_end + inboxes * (k_splits - 1) * warp_sum_bytes;
  const int slots = buffer == OutputBuffer::kOneSlot ? 1 : shape.slots_per_tile();
  const int warp_bytes = slots * int{sizeof(OutputSlot)};
  if (buffer == OutputBuffer::kInStages) {
    return {stages, stages_end, int{sizeof(Header)}, kStageBytes[kernel], warp_bytes, inboxes_end};
  }
  return {stages,      stages_end,
          inboxes_end, kWarpsPerWarpgroup * warp_bytes,
          warp_bytes,  inboxes_end + shape.math_warps() * warp_bytes};
}

}  // namespace octile::detail
