// How values pass between a warp's sums and rows in memory, through a slot in shared memory.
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

OCTILE_DEVICE void read_vec8(OutputSlot& slot, int index, Vec8& values) {
  unpack_quads(reinterpret_cast<float4&>(slot_float(slot, index)),
               reinterpret_cast<float4&>(slot_float(slot, index + 4)), values);
}

/// A rectangle of the output. Nothing outside it is touched, whatever a slot holds.
struct Patch {
  int first_row;
  int rows;
  int first_col;
  int cols;
};

/// Stores a slot that holds kRows rows of kCols floats, in any type and strides. For a whole warp.
template <int kRows, int kCols>
OCTILE_DEVICE void store_slot(OutputSlot& slot, const Output& output, int group,
                              const Patch& area) {
  const Matrix& matrix = output.values;
#pragma unroll 1
  for (int index = lane_index() * kVecSize; index < kRows * kCols; index += kWarpSize * kVecSize) {
    const int row = area.first_row + index / kCols;
    const int col = area.first_col + index % kCols;
    const int count = index / kCols < area.rows ? area.cols - index % kCols : 0;
    if (output.vectorized && count >= kVecSize) {
      Vec8 values;
      read_vec8(slot, index, values);
      if (output.adds()) {
        const Matrix& addend = output.addend();
        Vec8 terms;
        load_vec8(addend.data, addend.offset(group, row, 0) + output.column(col), addend.dtype,
                  terms);
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) values[i] += terms[i];
      }
      store_vec8(matrix.data, matrix.offset(group, row, 0) + output.column(col), matrix.dtype,
                 values);
    } else {
#pragma unroll 1
      for (int i = 0; i < lesser(count, int{kVecSize}); ++i) {
        output.store(group, row, col + i, slot_float(slot, index + i));
      }
    }
  }
}

/// Adds 16 rows and kCols columns of an aligned 16-bit matrix to sums in wgmma's layout. They are
/// loaded as vectors, all at once, and pass through `slot` to reach the lanes that need them.
template <int kCols>
OCTILE_DEVICE void add_patch(float* sums, const Matrix& addend, int group, const Patch& area,
                             OutputSlot& slot) {
  constexpr int kLanesPerRow = OutputSlot::kRowBytes / sizeof(uint4);
  constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
  constexpr int kChunkCols = kLanesPerRow * kVecSize;
  constexpr int kChunks = ceil_div(kCols, kChunkCols);
  const int lane = lane_index();
  const int own_row = lane / kLanesPerRow;
  const int own_col = lane % kLanesPerRow * kVecSize;
  const uint16_t* start = static_cast<const uint16_t*>(addend.data) +
                          addend.offset(group, area.first_row + own_row, 0) + area.first_col +
                          own_col;
  uint4 vectors[kChunks][kWarpRows / kRowsAtOnce] = {};
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kRowsAtOnce) {
      if (own_row + row >= area.rows || own_col + chunk * kChunkCols >= area.cols) continue;
      vectors[chunk][row / kRowsAtOnce] =
          *reinterpret_cast<const uint4*>(start + row * addend.row_stride + chunk * kChunkCols);
    }
  }
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kRowsAtOnce) {
      slot_element<uint4>(slot, own_row + row, own_col * 2) = vectors[chunk][row / kRowsAtOnce];
    }
    __syncwarp();
#pragma unroll
    for (int col = 0; col < lesser(kCols - chunk * kChunkCols, kChunkCols); col += 16) {
      const uint4 pairs =
          load_matrices(&slot_element<uint4>(slot, lane % 16, (col + lane / 16 * 8) * 2));
      Vec8 terms;
      addend.dtype == DType::kBFloat16 ? unpack_halves<DType::kBFloat16>(pairs, terms)
                                       : unpack_halves<DType::kFloat16>(pairs, terms);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) sums[(chunk * kChunkCols + col) / 2 + i] += terms[i];
    }
    __syncwarp();
  }
}

}  // namespace octile::detail
