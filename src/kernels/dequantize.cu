// Multiplies e4m3 data by their scales. A CTA takes a 128x128 block, 16 rows at a time.
#include "kernels/entries.h"
#include "kernels/octet.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kThreadsPerRow = kBlock / kOctet;

__global__ void __launch_bounds__(kQuantizeThreads)
    dequantize_kernel(const __grid_constant__ Dequantization job, bool pdl) {
  const Matrix& input = job.input.data;
  const Matrix& output = job.output;
  const auto [matrix, row_block, col_block] = job.blocks().locate(blockIdx.x);
  const int col = col_block * kBlock + static_cast<int>(threadIdx.x % kThreadsPerRow) * kOctet;
  const int first_row = row_block * kBlock + static_cast<int>(threadIdx.x / kThreadsPerRow);
  const int end_row = lesser(job.rows, (row_block + 1) * kBlock);
  const bool is_vector =
      input.has_aligned_octets() && output.has_aligned_octets() && col + kOctet <= job.cols;
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);

  for (int row = first_row; row < end_row; row += kQuantizeThreads / kThreadsPerRow) {
    if (is_vector) {
      Octet values;
      load_octet(input.data, input.offset(matrix, row, col), DType::kFloat8E4M3, values);
      const float scale = job.input.scales.at(matrix, row, col_block);
      for (float& value : values) value *= scale;
      store_octet(output.data, output.offset(matrix, row, col), output.dtype, values);
    } else {
      for (int c = col; c < lesser(col + kOctet, job.cols); ++c) job.convert(matrix, row, c);
    }
  }
}

}  // namespace

const void* dequantize_entry() { return reinterpret_cast<const void*>(dequantize_kernel); }

}  // namespace octile::detail
