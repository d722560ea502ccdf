// Quantizes a 128x128 block that a CTA holds in registers, an 8x8 patch to a thread. It is written
// as e4m3 in either orientation or both, with a scale for each row of the output or for the block.
#pragma once

#include "quantize/quantization.h"
#include "sm90/packed_vec8.cuh"

namespace octile::detail {

static_assert(kPatchesPerSide * kPatchesPerSide == kQuantizeThreads);

template <DType kType>
using Patch = PackedVec8<kType>[kVecSize];

/// Where this thread's patch starts in the block. A warp is 4 patches high and 8 wide, so that it
/// fills whole sectors in both orientations.
struct PatchCorner {
  int row;
  int col;

  OCTILE_DEVICE static PatchCorner own() {
    const int warp = static_cast<int>(threadIdx.x / kWarpSize);
    const int lane = lane_index();
    return {(warp / 2 * 4 + lane / 8) * kVecSize, (warp % 2 * 8 + lane % 8) * kVecSize};
  }
};

/// A value from each patch for each line of the block, which is a row or a column.
template <class T>
struct alignas(16) PerPatch {
  T values[kPatchesPerSide][kBlock + 4];  // padded against bank conflicts

  /// `along` is where the patch starts on the line.
  OCTILE_DEVICE void set(int line, int along, T value) { values[along / kVecSize][line] = value; }

  /// Calls `store(line, sum)` for the first `lines`. All threads call this, once they have set
  /// their values, and may set new ones afterwards.
  template <class Store>
  OCTILE_DEVICE void add_up(int lines, Store store) const {
    const int line = static_cast<int>(threadIdx.x);
    __syncthreads();
    if (line < lines) {
      T sum = 0;
#pragma unroll
      for (const auto& patches : values) sum += patches[line];
      store(line, sum);
    }
    __syncthreads();
  }
};

/// One orientation of the block. A line is a row of that output, and has one scale.
struct Lines {
  PerPatch<uint32_t> amax;
  float inverse_scale[kBlock];
};

/// The shared memory of `quantize_patches`.
struct PatchMemory {
  Lines rows;
  Lines cols;
  PerPatch<float> sums;
  uint32_t warp_amax[kQuantizeThreads / kWarpSize];
};

/// Where the block lands in one orientation's output.
struct BlockDestination {
  const QuantizedMatrix& output;
  int matrix;
  int first_line;
  int lines;
  int k_block;
  int length;  // of a line, within the block

  OCTILE_DEVICE void finish_scale(Lines& own, const PatchMemory& shared, int line,
                                  const ScaleRule& rule) const {
    uint32_t amax = 0;
    if (output.per_block()) {
      for (const uint32_t bits : shared.warp_amax) amax = greater(amax, bits);
    } else {
      for (const auto& patches : own.amax.values) amax = greater(amax, patches[line]);
    }
    const float scale = rule.scale_for(amax);
    own.inverse_scale[line] = 1.0F / scale;
    if (line < (output.per_block() ? 1 : lines)) {
      const Matrix& scales = output.scales.values;
      const int row = (first_line + line) >> output.scales.row_shift;
      static_cast<float*>(scales.data)[scales.offset(matrix, row, k_block)] = scale;
    }
  }

  /// `value(i, j)` is element `start + j` of line `line + i`.
  template <class Value>
  OCTILE_DEVICE void store_patch(const Lines& shared, int line, int start, Value value) const {
    const Matrix& data = output.data;
    const bool whole = data.has_aligned_rows(kVecSize) && start + kVecSize <= length;
    uint8_t* target = static_cast<uint8_t*>(data.data) +
                      data.offset(matrix, first_line + line, k_block * kBlock + start);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i, target += data.row_stride) {
      if (line + i >= lines) return;
      Vec8 values;
#pragma unroll
      for (int j = 0; j < kVecSize; ++j) values[j] = value(i, j) * shared.inverse_scale[line + i];
      store_e4m3(target, data.col_stride, pack_e4m3(values), length - start, whole);
    }
  }
};

/// Loads `cols` elements of each row i for which `exists(i)`, from `offset(i)` on.
template <DType kType, class Exists, class Offset>
OCTILE_DEVICE void load_patch(Patch<kType>& patch, const Matrix& input, int cols, Exists exists,
                              Offset offset) {
  if (input.has_aligned_vec8s() && cols >= kVecSize) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (exists(i)) patch[i].load_vector(input, offset(i));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (exists(i)) patch[i].load_elements(input, offset(i), cols);
    }
  }
}

/// For consecutive rows.
template <DType kType>
OCTILE_DEVICE void load_patch(Patch<kType>& patch, const Matrix& input, int64_t offset, int rows,
                              int cols) {
  load_patch(
      patch, input, cols, [&](int i) { return i < rows; },
      [&](int i) { return offset + i * input.row_stride; });
}

template <DType kType>
OCTILE_DEVICE void sum_columns(const Patch<kType>& patch, const Matrix& block_sums,
                               BlockGrid::Position block, int cols, PerPatch<float>& shared) {
  const auto [row, col] = PatchCorner::own();
#pragma unroll
  for (int j = 0; j < kVecSize; ++j) {
    float sum = 0;
#pragma unroll
    for (const PackedVec8<kType>& each : patch) sum += each[j];
    shared.set(col + j, row, sum);
  }
  shared.add_up(cols, [&](int line, float sum) {
    const int64_t offset = block_sums.offset(0, block.row_block, block.col_block * kBlock + line);
    static_cast<float*>(block_sums.data)[offset] = sum;
  });
}

/// `source` is the block's rows, and the patches hold zeros outside them and the matrix. All
/// threads call this, and may call it again with no barrier between.
template <DType kType>
OCTILE_DEVICE void quantize_patches(const Patch<kType>& patch, const Quantization& job,
                                    BlockGrid::Position block, Span source, PatchMemory& shared) {
  const auto [matrix, row_block, col_block] = block;
  const auto [row, col] = PatchCorner::own();
  const int first_col = col_block * kBlock;
  const int cols = lesser(job.groups.extent.cols - first_col, int{kBlock});
  const int thread = static_cast<int>(threadIdx.x);
  if (job.wants_sums()) sum_columns(patch, job.block_sums, block, cols, shared.sums);

  PackedVec8<kType> col_amax;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    col_amax.raise_to(patch[i]);
    shared.rows.amax.set(row + i, col, patch[i].amax_bits());
  }
  if (job.transposed.wanted()) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i)
      shared.cols.amax.set(col + i, row, magnitude_bits(col_amax[i]));
  }
  const uint32_t amax = __reduce_max_sync(kAllLanes, col_amax.amax_bits());
  if (lane_index() == 0) shared.warp_amax[thread / kWarpSize] = amax;
  __syncthreads();

  const int length = lesser(job.transposed_cols - row_block * kBlock, int{kBlock});
  const BlockDestination direct{job.direct, matrix, source.begin, source.size(), col_block, cols};
  const BlockDestination transposed{job.transposed, matrix, first_col, cols, row_block, length};
  if (thread < kBlock) {
    if (job.direct.wanted()) direct.finish_scale(shared.rows, shared, thread, job.rule);
  } else if (job.transposed.wanted()) {
    transposed.finish_scale(shared.cols, shared, thread - kBlock, job.rule);
  }
  __syncthreads();

  if (job.direct.wanted()) {
    direct.store_patch(shared.rows, row, col, [&](int i, int j) { return patch[i][j]; });
  }
  if (job.transposed.wanted()) {
    transposed.store_patch(shared.cols, col, row, [&](int i, int j) { return patch[j][i]; });
  }
}

}  // namespace octile::detail
