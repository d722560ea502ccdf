// How a warp lays a chunk of its sums out in shared memory, in rows, for storing.
#pragma once

#include <cuda/std/type_traits>

#include "gemm/core/shared_memory.h"
#include "sm90/vec8.cuh"

namespace octile::detail {

inline constexpr int kSlotFloatCols = OutputSlot::kRowBytes / sizeof(float);

template <class T>
OCTILE_DEVICE T& slot_element(OutputSlot& slot, int row, int byte) {
  return *reinterpret_cast<T*>(&slot.bytes[row][swizzled(row, byte)]);
}

/// Writes kCols columns from `sums` on, which are in wgmma's layout, as 16 rows of kType. Floats
/// can have their first `zero_cols` columns, a multiple of 8, replaced by zeros.
template <DType kType, int kCols>
OCTILE_DEVICE void fill_slot(OutputSlot& slot, const float* sums, int zero_cols = 0) {
  const int lane = lane_index();
  if constexpr (element_bytes(kType) != 2) {
    using Pair = cuda::std::conditional_t<kType == DType::kFloat32, float2, __nv_fp8x2_e4m3>;
#pragma unroll
    for (int i = 0; i < kCols / 2; i += 2) {
      const int col = i / 4 * 8 + lane % 4 * 2;
      float2 pair{sums[i], sums[i + 1]};
      if (kType == DType::kFloat32) {
        pair = i / 4 * 8 < zero_cols ? float2{} : float2{detached(pair.x), detached(pair.y)};
      }
      slot_element<Pair>(slot, lane / 4 + i % 4 * 4, col * element_bytes(kType)) = Pair(pair);
    }
  } else {
#pragma unroll
    for (int col = 0; col < kCols; col += 16) {
      store_matrices(&slot_element<uint4>(slot, lane % 16, (col + lane / 16 * 8) * 2),
                     pack_halves<kType>(sums + col / 2));
    }
  }
}

/// Writes the same as kCols rows of 16 floats, two to each row of the slot.
template <int kCols>
OCTILE_DEVICE void fill_slot_transposed(OutputSlot& slot, const float* sums) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < kCols / 2; ++i) {
    const int position = i % 2 * kWarpRows + i / 2 % 2 * 8 + lane / 4;
    slot_element<float>(slot, i / 4 * 4 + lane % 4, position * 4) = sums[i];
  }
}

/// Float number `index` of a slot, counting along its rows.
OCTILE_DEVICE float& slot_float(OutputSlot& slot, int index) {
  return slot_element<float>(slot, index / kSlotFloatCols, index % kSlotFloatCols * 4);
}

}  // namespace octile::detail
