// A validated quantization, and the arithmetic that both back ends share.
#pragma once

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
    const auto amax = bit_cast<float>(greater(amax_bits, magnitude_bits(amax_floor)));
    if (!(amax <= kFloatMax)) return amax;
    // A subnormal scale has no finite reciprocal, and would turn zeros into NaN.
    const float scale = greater(amax / kE4M3Max, kLeastNormalFloat);
    if (!power_of_two) return scale;
    return bit_cast<float>((bit_cast<uint32_t>(scale) + kMantissa) & ~kMantissa);
  }
};

/// One orientation of a quantizer's output. It is not wanted if `data` has no address.
struct QuantizedMatrix {
  Matrix data;
  Scales scales;

  [[nodiscard]] OCTILE_PORTABLE bool wanted() const { return data.data != nullptr; }
  [[nodiscard]] OCTILE_PORTABLE bool per_block() const { return scales.row_shift != 0; }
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

struct Quantization {
  Matrix input;
  /// kUniform, kCounts or kKOffsets. Its extent holds the input's rows and columns.
  Groups groups;
  int matrices = 1;
  int transposed_cols = 0;  // the input's rows, plus any padding between groups
  QuantizedMatrix direct;
  QuantizedMatrix transposed;
  ScaleRule rule;

  [[nodiscard]] OCTILE_PORTABLE BlockGrid blocks() const {
    return {matrices, ceil_div(transposed_cols, kBlock), ceil_div(groups.extent.cols, kBlock)};
  }

  /// The input rows behind block `block` of matrix `matrix`. All lanes call this together.
  template <class Lanes>
  [[nodiscard]] OCTILE_PORTABLE Span row_block(int matrix, int block) const {
    int rows = groups.extent.rows;
    if (groups.grouping == Grouping::kKOffsets) {
      return find_padded_block<Lanes>(groups, rows, block).contents;
    }
    if (groups.grouping == Grouping::kCounts) rows = clamp(groups.value(matrix), 0, rows);
    return {block * kBlock, clamp(rows, block * kBlock, (block + 1) * kBlock)};
  }
};

struct Dequantization {
  int matrices = 1;
  int rows = 0;
  int cols = 0;
  QuantizedMatrix input;
  Matrix output;

  [[nodiscard]] OCTILE_PORTABLE BlockGrid blocks() const {
    return {matrices, ceil_div(rows, kBlock), ceil_div(cols, kBlock)};
  }
  OCTILE_PORTABLE void convert(int matrix, int row, int col) const {
    const float scale = input.scales.at(matrix, row, col / kBlock);
    output.store(matrix, row, col, input.data.load(matrix, row, col) * scale);
  }
};

}  // namespace octile::detail
