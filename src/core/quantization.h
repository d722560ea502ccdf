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

  /// Zeroes some rows of one K block, of which the data have `cols` columns, and the scales that
  /// only those rows have. `threads` threads share the work.
  OCTILE_PORTABLE void zero(int matrix, Span rows, int k_block, int cols, int thread,
                            int threads) const {
    constexpr int kPiecesPerRow = kBlock / kOctet;
    for (int piece = thread; piece < rows.size() * kPiecesPerRow; piece += threads) {
      const int row = rows.begin + piece / kPiecesPerRow;
      const int col = piece % kPiecesPerRow * kOctet;
      uint8_t* bytes =
          static_cast<uint8_t*>(data.data) + data.offset(matrix, row, k_block * kBlock + col);
      if (col + kOctet <= cols && data.has_aligned_octets()) {
        *reinterpret_cast<uint64_t*>(bytes) = 0;
      } else {
        for (int i = 0; i < lesser(cols - col, int{kOctet}); ++i) bytes[i * data.col_stride] = 0;
      }
      if (col == 0 && (!per_block() || row % kBlock == 0)) {
        const Matrix& values = scales.values;
        static_cast<float*>(values.data)[values.offset(matrix, row >> scales.row_shift, k_block)] =
            0;
      }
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
    const int rows = greater(transposed_cols, groups.extent.rows);
    return {matrices, ceil_div(rows, kBlock), ceil_div(groups.extent.cols, kBlock)};
  }

  /// Those of a block's 128 rows that come before `end`.
  OCTILE_PORTABLE static Span rows_before(int end, int row_block) {
    return {row_block * kBlock, clamp(end, row_block * kBlock, (row_block + 1) * kBlock)};
  }

  /// The input rows behind a block. All lanes call this together, for blocks in ascending order.
  template <class Lanes>
  [[nodiscard]] OCTILE_PORTABLE Span source_rows(BlockGrid::Position block,
                                                 PaddedBlockFinder<Lanes>& finder) const {
    const int rows = groups.extent.rows;
    if (groups.grouping == Grouping::kKOffsets) {
      return finder.find(groups, rows, block.row_block).contents;
    }
    const int count = groups.is_routed() ? clamp(groups.value(block.matrix), 0, rows) : rows;
    return rows_before(count, block.row_block);
  }

  /// Zeroes what no group covers of a block of each output. With offsets, `last_end` is where the
  /// last group ends.
  OCTILE_PORTABLE void zero_unused(BlockGrid::Position block, Span source, int last_end, int thread,
                                   int threads) const {
    const auto [matrix, row_block, col_block] = block;
    const Span cols = rows_before(groups.extent.cols, col_block);
    if (direct.wanted()) {
      const Span rows = rows_before(groups.extent.rows, row_block);
      const int used = groups.grouping == Grouping::kCounts ? source.end : last_end;
      direct.zero(matrix, {greater(used, rows.begin), rows.end}, col_block, cols.size(), thread,
                  threads);
    }
    if (transposed.wanted() && source.size() == 0 && row_block * kBlock < transposed_cols) {
      transposed.zero(matrix, cols, row_block, kBlock, thread, threads);
    }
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
