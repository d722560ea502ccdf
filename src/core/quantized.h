// How a block's scale is chosen, and a matrix with its scales. Both back ends share the arithmetic.
#pragma once

#include <cmath>

#include "core/groups.h"
#include "core/matrix.h"

namespace octile::detail {

/// Magnitudes are compared as integers, which puts NaN above infinity, so that neither is lost.
OCTILE_PORTABLE uint32_t magnitude_bits(float value) {
  return bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
}

struct ScaleRule {
  float amax_floor = 0.0F;
  bool power_of_two = false;

  [[nodiscard]] OCTILE_PORTABLE float scale_for(uint32_t amax_bits) const {
    constexpr uint32_t kMantissa = 0x007FFFFF;
    constexpr uint32_t kNan = 0x7FC00000;
    const auto amax = bit_cast<float>(greater(amax_bits, magnitude_bits(amax_floor)));
    if (!(amax <= kFloatMax)) return amax > kFloatMax ? amax : bit_cast<float>(kNan);
    // One correction makes this the rounded quotient for every amax, without a division's branches.
    constexpr float kInverse = 1.0F / kE4M3Max;
    const float estimate = amax * kInverse;
    const float quotient = fmaf(fmaf(-kE4M3Max, estimate, amax), kInverse, estimate);
    // A subnormal scale has no finite reciprocal, and would turn zeros into NaN.
    const float scale = greater(quotient, kLeastNormalFloat);
    if (!power_of_two) return scale;
    return bit_cast<float>((bit_cast<uint32_t>(scale) + kMantissa) & ~kMantissa);
  }

  /// Readies one block of values for their cast to e4m3, and returns its scale. For the CPU.
  float divide_by_scale(float* values, int count) const {
    uint32_t amax = 0;
    for (int i = 0; i < count; ++i) amax = greater(amax, magnitude_bits(values[i]));
    const float scale = scale_for(amax);
    const float inverse = 1.0F / scale;
    for (int i = 0; i < count; ++i) values[i] *= inverse;
    return scale;
  }
};

/// One orientation of a quantizer's output. It is not wanted if `data` has no address.
struct QuantizedMatrix {
  Matrix data;
  Scales scales;

  [[nodiscard]] OCTILE_PORTABLE bool wanted() const { return data.data != nullptr; }
  [[nodiscard]] OCTILE_PORTABLE bool per_block() const { return scales.row_shift != 0; }

  /// Zeroes some rows of one K block, of which the data have `cols` columns, and the scales that
  /// only those rows have. `threads` threads share the work.
  OCTILE_PORTABLE void zero(int matrix, Span rows, int k_block, int cols, int thread,
                            int threads) const {
    if (rows.size() <= 0) return;
    constexpr int kPiecesPerRow = kBlock / kVecSize;
    const bool is_aligned = data.has_aligned_rows(kVecSize);
    uint8_t* start =
        static_cast<uint8_t*>(data.data) + data.offset(matrix, rows.begin, k_block * kBlock);
    for (int piece = thread; piece < rows.size() * kPiecesPerRow; piece += threads) {
      const int col = piece % kPiecesPerRow * kVecSize;
      uint8_t* row = start + piece / kPiecesPerRow * data.row_stride;
      if (is_aligned && col + kVecSize <= cols) {
        *reinterpret_cast<uint64_t*>(row + col) = 0;
      } else {
        for (int i = col; i < lesser(cols, col + kVecSize); ++i) row[i * data.col_stride] = 0;
      }
    }
    const Matrix& values = scales.values;
    for (int row = rows.begin + thread; row < rows.end; row += threads) {
      if (per_block() && row % kBlock != 0) continue;
      static_cast<float*>(values.data)[values.offset(matrix, row >> scales.row_shift, k_block)] = 0;
    }
  }
};

/// Numbers the 128x128 blocks of a batch of matrices, along their rows.
struct BlockGrid {
  struct Position {
    int matrix;
    int row_block;
    int col_block;
  };

  int matrices;
  int row_blocks;
  int col_blocks;

  [[nodiscard]] constexpr int64_t count() const {
    return int64_t{matrices} * row_blocks * col_blocks;
  }
  [[nodiscard]] OCTILE_PORTABLE Position locate(unsigned block) const {
    const unsigned band = block / col_blocks;
    const unsigned matrix = band / row_blocks;
    return {static_cast<int>(matrix), static_cast<int>(band - matrix * row_blocks),
            static_cast<int>(block - band * col_blocks)};
  }
};

}  // namespace octile::detail
