// A checked quantization, and the two back ends that run it.
#pragma once

#include "core/quantized.h"
#include "quantize/grid.h"

namespace octile::detail {

struct Quantization {
  Matrix input;
  /// kUniform, kCounts or kKOffsets. Its extent holds the input's rows and columns.
  Groups groups;
  int matrices = 1;
  int transposed_cols = 0;  // the input's rows, plus any padding between groups
  QuantizedMatrix direct;
  QuantizedMatrix transposed;
  ScaleRule rule;
  /// If it has ids: the row of `input` behind each row of the extent.
  RowIds gather{};
  /// If it has an address: FP32 sums down the columns of each block, with a row for each row block.
  Matrix block_sums;

  [[nodiscard]] OCTILE_PORTABLE bool gathers() const { return gather.ids != nullptr; }
  [[nodiscard]] OCTILE_PORTABLE bool wants_sums() const { return block_sums.data != nullptr; }
  [[nodiscard]] OCTILE_PORTABLE bool has_outputs() const {
    return direct.wanted() || transposed.wanted() || wants_sums();
  }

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

  /// Zeroes a block of the direct output from `first_row` on. `threads` threads share the work.
  OCTILE_PORTABLE void zero_direct(BlockGrid::Position block, int first_row, int thread,
                                   int threads) const {
    const Span rows = rows_before(groups.extent.rows, block.row_block);
    direct.zero(block.matrix, {greater(first_row, rows.begin), rows.end}, block.col_block,
                rows_before(groups.extent.cols, block.col_block).size(), thread, threads);
  }

  /// Zeroes the part of the output that a block's `source` rows leave unused. With offsets, the
  /// direct output's blocks do not follow the source, and are left to `zero_direct`.
  OCTILE_PORTABLE void zero_unused(BlockGrid::Position block, Span source, int thread,
                                   int threads) const {
    if (groups.grouping == Grouping::kCounts) {
      zero_direct(block, source.end, thread, threads);
    } else if (transposed.wanted() && source.size() == 0 &&
               block.row_block * kBlock < transposed_cols) {
      transposed.zero(block.matrix, rows_before(groups.extent.cols, block.col_block),
                      block.row_block, kBlock, thread, threads);
    }
  }

  [[nodiscard]] OCTILE_PORTABLE bool zeroes_rows_past_offsets() const {
    return groups.zero_unused && groups.grouping == Grouping::kKOffsets && direct.wanted();
  }
};

/// Makes each group of the job's rows start a block of its transpose.
void take_offsets(Checker& check, const TensorView& offsets, Quantization& job);

/// Hands the job to the back end for `device`.
void run(const Checker& check, const Quantization& job, Device device,
         const LaunchOptions& options);

/// Returns false, and does nothing, unless the job suits the kernel for whole rows.
bool launch_by_rows(const Gpu& gpu, const Quantization& job, const LaunchOptions& options);

/// By the input's type. The first take a CTA for each block. With groups, fewer will do.
extern const KernelPerType<Quantization> kQuantizeKernels;
extern const KernelPerType<Quantization> kQuantizeGroupsKernels;
extern const KernelPerType<Quantization> kQuantizeGatheredKernels;

namespace cpu {

void quantize(const Quantization& job);

/// Adds up `count` terms of a block's line in the kernels' order: each patch's, and then the
/// patches. `add(sum, i)` returns `sum` with term i added.
template <class Add>
float sum_by_patches(int count, Add add) {
  float total = 0;
  for (int first = 0; first < count; first += kVecSize) {
    float sum = 0;
    for (int i = first; i < lesser(first + kVecSize, count); ++i) sum = add(sum, i);
    total += sum;
  }
  return total;
}

}  // namespace cpu

}  // namespace octile::detail
