// The quantizer. A CTA reads a 128x128 block once, keeps it in registers, and writes it as e4m3 in
// either orientation or both, with a scale for each row of the output or one for the whole block.
#include "kernels/entries.h"
#include "kernels/raw_octet.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

/// Each thread holds an 8x8 patch, so a row or column of the block is spread over this many.
constexpr int kPatchesPerSide = kBlock / kOctet;
constexpr int kWarps = kQuantizeThreads / kWarpSize;
static_assert(kPatchesPerSide * kPatchesPerSide == kQuantizeThreads);

/// One orientation of the block. A line is a row of that output, and has one scale.
struct Lines {
  uint32_t patch_amax[kPatchesPerSide][kBlock + 4];  // padded against bank conflicts
  float inverse_scale[kBlock];
};

/// Where the block lands in one orientation's output.
struct Destination {
  const QuantizedMatrix& output;
  int matrix;
  int first_line;
  int lines;
  int k_block;
  int length;  // of a line, within the block

  OCTILE_DEVICE void finish_scale(Lines& shared, const uint32_t (&warp_amax)[kWarps], int line,
                                  const ScaleRule& rule) const {
    uint32_t amax = 0;
    if (output.per_block()) {
      for (const uint32_t bits : warp_amax) amax = greater(amax, bits);
    } else {
      for (const auto& patches : shared.patch_amax) amax = greater(amax, patches[line]);
    }
    const float scale = rule.scale_for(amax);
    shared.inverse_scale[line] = 1.0F / scale;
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
    const bool whole = data.has_aligned_rows(kOctet) && start + kOctet <= length;
    uint8_t* target = static_cast<uint8_t*>(data.data) +
                      data.offset(matrix, first_line + line, k_block * kBlock + start);
#pragma unroll
    for (int i = 0; i < kOctet; ++i, target += data.row_stride) {
      if (line + i >= lines) return;
      Octet values;
#pragma unroll
      for (int j = 0; j < kOctet; ++j) values[j] = value(i, j) * shared.inverse_scale[line + i];
      store_e4m3(target, data.col_stride, pack_e4m3(values), length - start, whole);
    }
  }
};

template <DType kType>
OCTILE_DEVICE void load_patch(RawOctet<kType> (&patch)[kOctet], const Matrix& input, int64_t offset,
                              int rows, int cols) {
  if (input.has_aligned_octets() && cols >= kOctet) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < rows) patch[i].load_vector(input, offset + i * input.row_stride);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < rows) patch[i].load_elements(input, offset + i * input.row_stride, cols);
    }
  }
}

/// `source` is the block's rows in the input.
template <DType kType>
OCTILE_DEVICE void quantize_block(const Quantization& job, BlockGrid::Position block, Span source) {
  __shared__ alignas(16) Lines row_lines;
  __shared__ alignas(16) Lines col_lines;
  __shared__ uint32_t warp_amax[kWarps];

  const auto [matrix, row_block, col_block] = block;
  const auto [first_row, end_row] = source;
  const int rows = end_row - first_row;
  if (rows == 0) return;
  const int first_col = col_block * kBlock;
  const int cols = lesser(job.groups.extent.cols - first_col, int{kBlock});

  // A warp is 4 patches high and 8 wide, so that it fills whole sectors in both orientations.
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / kWarpSize;
  const int lane = lane_index();
  const int row = (warp / 2 * 4 + lane / 8) * kOctet;
  const int col = (warp % 2 * 8 + lane % 8) * kOctet;
  RawOctet<kType> patch[kOctet];
  load_patch(patch, job.input, job.input.offset(matrix, first_row + row, first_col + col),
             rows - row, cols - col);

  RawOctet<kType> col_amax;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    col_amax.raise_to(patch[i]);
    row_lines.patch_amax[col / kOctet][row + i] = patch[i].amax_bits();
  }
  if (job.transposed.wanted()) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      col_lines.patch_amax[row / kOctet][col + i] = magnitude_bits(col_amax[i]);
    }
  }
  const uint32_t amax = __reduce_max_sync(kAllLanes, col_amax.amax_bits());
  if (lane == 0) warp_amax[warp] = amax;
  __syncthreads();

  const int padded_rows = lesser(job.transposed_cols - row_block * kBlock, int{kBlock});
  const Destination direct{job.direct, matrix, first_row, rows, col_block, cols};
  const Destination transposed{job.transposed, matrix, first_col, cols, row_block, padded_rows};
  if (thread < kBlock) {
    if (job.direct.wanted()) direct.finish_scale(row_lines, warp_amax, thread, job.rule);
  } else if (job.transposed.wanted()) {
    transposed.finish_scale(col_lines, warp_amax, thread - kBlock, job.rule);
  }
  __syncthreads();

  if (job.direct.wanted()) {
    direct.store_patch(row_lines, row, col, [&](int i, int j) { return patch[i][j]; });
  }
  if (job.transposed.wanted()) {
    transposed.store_patch(col_lines, col, row, [&](int i, int j) { return patch[j][i]; });
  }
}

template <DType kType>
constexpr int kCtasPerSm = kType == DType::kFloat32 ? 2 : 4;

template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, kCtasPerSm<kType>)
    quantize_kernel(const __grid_constant__ Quantization job, bool pdl) {
  const BlockGrid::Position block = job.blocks().locate(blockIdx.x);
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  quantize_block<kType>(job, block, job.rows_before(job.groups.extent.rows, block.row_block));
}

/// Finding a block's rows takes a pass over the offsets, which a CTA shares among its blocks.
template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, kCtasPerSm<kType>)
    quantize_groups_kernel(const __grid_constant__ Quantization job, bool pdl) {
  const Groups& groups = job.groups;
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  const bool needs_end =
      groups.zero_unused && groups.grouping == Grouping::kKOffsets && job.direct.wanted();
  const int end = needs_end ? last_end<WarpLanes>(groups, groups.extent.rows) : 0;
  PaddedBlockFinder<WarpLanes> finder;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < job.blocks().count(); index += gridDim.x) {
    const BlockGrid::Position block = job.blocks().locate(index);
    const Span source = job.source_rows(block, finder);
    if (groups.zero_unused)
      job.zero_unused(block, source, end, static_cast<int>(threadIdx.x), kQuantizeThreads);
    quantize_block<kType>(job, block, source);
  }
}

template <DType kType>
const void* entry(bool has_groups) {
  return reinterpret_cast<const void*>(has_groups ? quantize_groups_kernel<kType>
                                                  : quantize_kernel<kType>);
}

}  // namespace

const void* quantize_entry(DType input, bool has_groups) {
  return input == DType::kBFloat16  ? entry<DType::kBFloat16>(has_groups)
         : input == DType::kFloat16 ? entry<DType::kFloat16>(has_groups)
                                    : entry<DType::kFloat32>(has_groups);
}

}  // namespace octile::detail
