// The rows that a kernel reads, and the ones with 1x128 scales that it ends in.
//
// With kIsAligned, which the host finds out, every access is a whole aligned Vec8, and the kernel
// has no code for any other.
#pragma once

#include <algorithm>

#include "runtime/gpu.h"
#include "sm90/block_part.cuh"
#include "sm90/packed_vec8.cuh"

namespace octile::detail {

/// One row of a batch of matrices.
struct Row {
  int matrix;
  int row;
};

struct RowOutput {
  int matrices;
  int rows;  // in each
  int cols;
  QuantizedMatrix output;
  ScaleRule rule;

  [[nodiscard]] OCTILE_PORTABLE int all_rows() const { return matrices * rows; }
  [[nodiscard]] int64_t blocks() const { return int64_t{all_rows()} * ceil_div(cols, kBlock); }
  /// Whether the work fills the GPU, so that the instructions count and not how long one thread
  /// takes.
  [[nodiscard]] bool is_bulky() const { return blocks() > 8192; }
  [[nodiscard]] OCTILE_PORTABLE Row locate(unsigned row) const {
    const unsigned matrix = matrices > 1 ? row / rows : 0;
    return {static_cast<int>(matrix), static_cast<int>(row - matrix * rows)};
  }

  /// For the CPU. It overwrites the row's `values`.
  void store_row(Row at, float* values) const {
    for (int first = 0; first < cols; first += kBlock) {
      const int count = lesser(cols - first, kBlock);
      const float scale = rule.divide_by_scale(values + first, count);
      output.scales.values.store(at.matrix, at.row, first / kBlock, scale);
    }
    for (int col = 0; col < cols; ++col) output.data.store(at.matrix, at.row, col, values[col]);
  }

  [[nodiscard]] bool is_aligned_with(std::initializer_list<const Matrix*> inputs) const {
    const auto is_aligned = [](const Matrix* matrix) {
      return matrix->data == nullptr || matrix->has_aligned_vec8s();
    };
    return cols % kVecSize == 0 && is_aligned(&output.data) &&
           std::ranges::all_of(inputs, is_aligned);
  }
};

/// Where a thread's part of a block lies when blocks are numbered through all rows, so that short
/// rows fill the CTAs too.
template <int kVectors>
struct OwnPart {
  static constexpr int kThreads = 256;
  using Part = BlockPart<kVectors>;

  Row at;
  int col;
  int count;  // of the row's elements from `col` on

  static Grid grid(const RowOutput& out) {
    return {ceil_div(out.blocks(), kThreads / Part::kLanes), kThreads};
  }

  OCTILE_DEVICE explicit OwnPart(const RowOutput& out) {
    const unsigned blocks_per_row = ceil_div(out.cols, kBlock);
    const unsigned block = blockIdx.x * (kThreads / Part::kLanes) + threadIdx.x / Part::kLanes;
    const unsigned row = block / blocks_per_row;
    at = out.locate(row);
    col = static_cast<int>(block - row * blocks_per_row) * kBlock + Part::first_col_in_block();
    count = row < out.all_rows() ? out.cols - col : 0;
  }
};

/// A BlockPart's inputs, as they lie in memory.
template <DType kType, int kVectors>
struct PackedPart {
  PackedVec8<kType> vectors[kVectors];

  OCTILE_DEVICE float operator[](int i) const { return vectors[i / kVecSize][i % kVecSize]; }
};

/// One row of an unquantized matrix. Of each Vec8, only the first `count` elements exist.
template <DType kType, bool kIsAligned>
class PlainRow {
 public:
  OCTILE_DEVICE PlainRow(const Matrix& matrix, Row at)
      : row_{static_cast<uint8_t*>(matrix.data) +
                 matrix.offset(at.matrix, at.row, 0) * element_bytes(kType),
             0, 0, kIsAligned ? 1 : matrix.col_stride} {}

  /// Elements that do not exist are zeros.
  [[nodiscard]] OCTILE_DEVICE PackedVec8<kType> load(int col, int count) const {
    PackedVec8<kType> packed;
    if (count <= 0) return packed;
    kIsAligned ? packed.load_vector(row_, col)
               : packed.load_elements(row_, col * row_.col_stride, count);
    return packed;
  }

  template <int kVectors>
  [[nodiscard]] OCTILE_DEVICE PackedPart<kType, kVectors> load_part(int col, int count) const {
    PackedPart<kType, kVectors> part;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int skipped = i * BlockPart<kVectors>::kStep;
      part.vectors[i] = load(col + skipped, count - skipped);
    }
    return part;
  }

  OCTILE_DEVICE void store(int col, int count, const PackedVec8<kType>& packed) const {
    if (count <= 0) return;
    kIsAligned ? packed.store_vector(row_, col)
               : packed.store_elements(row_, col * row_.col_stride, count);
  }

 private:
  Matrix row_;
};

template <bool kIsAligned>
class QuantizedRow {
 public:
  OCTILE_DEVICE QuantizedRow(const RowOutput& out, Row at)
      : data_(static_cast<uint8_t*>(out.output.data.data) +
              out.output.data.offset(at.matrix, at.row, 0)),
        scales_(static_cast<float*>(out.output.scales.values.data) +
                out.output.scales.values.offset(at.matrix, at.row, 0)),
        data_stride_(kIsAligned ? 1 : out.output.data.col_stride),
        scale_stride_(out.output.scales.values.col_stride),
        rule_(out.rule) {}

  /// Of `part`, which starts at `col`, only what lies within `count` columns from there exists.
  template <int kVectors>
  OCTILE_DEVICE void store(int col, int count, BlockPart<kVectors>& part, float amax) const {
    const float scale = part.divide_by_scale(rule_, amax);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int skipped = i * BlockPart<kVectors>::kStep;
      if (skipped >= count) return;
      store_e4m3(data_ + (col + skipped) * data_stride_, data_stride_, pack_e4m3(part.vectors[i]),
                 count - skipped, kIsAligned);
      if (i == 0 && col % kBlock == 0) scales_[(col >> kBlockShift) * scale_stride_] = scale;
    }
  }

 private:
  uint8_t* data_;
  float* scales_;
  int64_t data_stride_;
  int64_t scale_stride_;
  ScaleRule rule_;
};

}  // namespace octile::detail
