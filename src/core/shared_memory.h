// What a GEMM kernel keeps in shared memory:
//
//     | Header | Stage ... Stage | output slots of each math warp | split-K inboxes |
//
// The planner budgets with the sizes of these same structs.
#pragma once

#include <array>
#include <utility>

#include "core/kernel_table.h"
#include "core/problem.h"

namespace octile::detail {

/// An mbarrier. sm90/barrier.cuh has its operations.
struct Barrier {
  uint64_t state;
};

/// The 128-byte swizzle repeats every 8 rows, and a matrix must start where it does.
inline constexpr int kSwizzleBytes = 8 * kStageRowBytes;

inline constexpr int kMaxStages = 32;
inline constexpr int kMaxMathWarps = 12;
inline constexpr int kMaxKSplits = 8;

struct alignas(16) TileSlot {
  Tile tile;
  Barrier full;   // the scheduler has written `tile`
  Barrier empty;  // every other role is done with `tile`
};

struct alignas(kSwizzleBytes) Header {
  static constexpr int kTileSlots = 8;

  TileSlot tiles[kTileSlots];
  Barrier inbox_full[kMaxMathWarps];  // the other CTAs' sums have reached this warp's inbox
};

/// One K block of a tile.
template <int kKernel>
struct alignas(kSwizzleBytes) Stage {
  static constexpr int kLeftRows = kKernels[kKernel].height();
  static constexpr int kRightRows = kKernels[kKernel].width;
  static constexpr int kRightScales = kRightRows / kKernels[kKernel].rows_per_right_scale();

  uint8_t left[kLeftRows][kStageRowBytes];
  uint8_t right[kRightRows][kStageRowBytes];
  float left_scales[kLeftRows];
  float right_scales[kRightScales];
  Barrier full;   // both operands and their scales have landed
  Barrier empty;  // every math warp, in every CTA that shares the loads, has read them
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
}
(std::make_integer_sequence<int, kKernelCount>{});

struct SharedLayout {
  int stages;
  int output_slots;  // for each math warp
  int stages_end;    // offsets in bytes
  int outputs_end;
  int total_bytes;
};

constexpr SharedLayout shared_layout(int kernel, int stages, int output_slots, int k_splits) {
  const KernelShape& shape = kKernels[kernel];
  const int stages_end = int{sizeof(Header)} + stages * kStageBytes[kernel];
  const int outputs_end = stages_end + shape.math_warps() * output_slots * int{sizeof(OutputSlot)};
  const int warp_sum_bytes = shape.sums_per_thread() * kWarpSize * int{sizeof(float)};
  const int inbox_bytes = ceil_div(shape.math_warps(), k_splits) * (k_splits - 1) * warp_sum_bytes;
  return {stages, output_slots, stages_end, outputs_end, outputs_end + inbox_bytes};
}

}  // namespace octile::detail
