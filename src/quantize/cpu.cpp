// The quantizer on the CPU.
#include <algorithm>
#include <array>
#include <vector>

#include "core/lanes.h"
#include "quantize/quantization.h"
#include "runtime/parallel.h"

namespace octile::detail::cpu {
namespace {

/// Where a block of values goes in one orientation. A line is a row of that output.
struct Destination {
  int matrix;
  int first_line;
  int lines;
  int k_block;
  int length;
};

/// `value(line, i)` reads the block.
template <class Value>
void write_block(const QuantizedMatrix& output, const ScaleRule& rule, const Destination& to,
                 Value value) {
  const int lines_per_scale = 1 << output.scales.row_shift;
  for (int first = 0; first < to.lines; first += lines_per_scale) {
    const int end = std::min(first + lines_per_scale, to.lines);
    uint32_t amax = 0;
    for (int line = first; line < end; ++line) {
      for (int i = 0; i < to.length; ++i) amax = std::max(amax, magnitude_bits(value(line, i)));
    }
    const float scale = rule.scale_for(amax);
    const float inverse = 1.0F / scale;
    output.scales.values.store(to.matrix, (to.first_line + first) / lines_per_scale, to.k_block,
                               scale);
    for (int line = first; line < end; ++line) {
      for (int i = 0; i < to.length; ++i) {
        output.data.store(to.matrix, to.first_line + line, to.k_block * kBlock + i,
                          value(line, i) * inverse);
      }
    }
  }
}

/// `source` is the block's rows in the input.
void quantize_block(const Quantization& job, BlockGrid::Position position, Span source) {
  const auto [matrix, row_block, col_block] = position;
  if (source.size() == 0) return;
  const int first_col = col_block * kBlock;
  const int cols = std::min(job.groups.extent.cols - first_col, kBlock);
  std::array<std::array<float, kBlock>, kBlock> values;
  for (int row = 0; row < source.size(); ++row) {
    const int from = job.gathers() ? job.gather.at(source.begin + row) : source.begin + row;
    for (int col = 0; col < cols; ++col) {
      values[row][col] = from < 0 ? 0.0F : job.input.load(matrix, from, first_col + col);
    }
  }
  for (int col = 0; job.wants_sums() && col < cols; ++col) {
    const auto add = [&](float sum, int row) { return sum + values[row][col]; };
    job.block_sums.store(0, row_block, first_col + col, sum_by_patches(source.size(), add));
  }
  if (job.direct.wanted()) {
    write_block(job.direct, job.rule, {matrix, source.begin, source.size(), col_block, cols},
                [&](int row, int col) { return values[row][col]; });
  }
  if (job.transposed.wanted()) {
    const int padded_rows = std::min(job.transposed_cols - row_block * kBlock, kBlock);
    write_block(job.transposed, job.rule, {matrix, first_col, cols, row_block, padded_rows},
                [&](int col, int row) { return row < source.size() ? values[row][col] : 0.0F; });
  }
}

}  // namespace

void quantize(const Quantization& job) {
  const BlockGrid grid = job.blocks();
  const double elements = 1.0 * job.matrices * job.transposed_cols * job.groups.extent.cols;
  if (job.zeroes_rows_past_offsets()) {
    const int end = last_end<SingleLane>(job.groups, job.groups.extent.rows);
    for (int64_t block = 0; block < grid.count(); ++block) {
      job.zero_direct(grid.locate(block), end, 0, 1);
    }
  }
  // Threads take blocks in any order, so their rows are found beforehand.
  std::vector<Span> sources(grid.count() / grid.col_blocks);
  PaddedBlockFinder<SingleLane> finder;
  for (size_t band = 0; band < sources.size(); ++band) {
    sources[band] = job.source_rows(grid.locate(band * grid.col_blocks), finder);
  }
  parallel_for(grid.count(), elements * kOperationsPerElement, [&](int64_t block) {
    const Span source = sources[block / grid.col_blocks];
    quantize_block(job, grid.locate(block), source);
    if (job.groups.zero_unused) job.zero_unused(grid.locate(block), source, 0, 1);
  });
}

}  // namespace octile::detail::cpu
