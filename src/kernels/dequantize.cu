// Multiplies e4m3 data by their scales, eight elements to a thread.
#include "kernels/entries.h"
#include "kernels/octet.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

__global__ void __launch_bounds__(kDequantizeThreads)
    dequantize_kernel(const __grid_constant__ Dequantization job) {
  const Matrix& input = job.input.data;
  const Matrix& output = job.output;
  const bool aligned = input.has_aligned_octets() && output.has_aligned_octets();
  const int row_octets = ceil_div(job.cols, kOctet);
  const int64_t octets = int64_t{job.matrices} * job.rows * row_octets;
  wait_for_previous_kernel();
  let_next_kernel_start();

  for (int64_t index = int64_t{blockIdx.x} * kDequantizeThreads + threadIdx.x; index < octets;
       index += int64_t{gridDim.x} * kDequantizeThreads) {
    const int line = static_cast<int>(index / row_octets);
    const int col = static_cast<int>(index - int64_t{line} * row_octets) * kOctet;
    const int matrix = line / job.rows;
    const int row = line % job.rows;
    const float scale = job.input.scales.at(matrix, row, col / kBlock);
    if (aligned && col + kOctet <= job.cols) {
      Octet values;
      load_octet(input.data, input.offset(matrix, row, col), DType::kFloat8E4M3, values);
      for (float& value : values) value *= scale;
      store_octet(output.data, output.offset(matrix, row, col), output.dtype, values);
    } else {
      for (int c = col; c < lesser(col + kOctet, job.cols); ++c) {
        output.store(matrix, row, c, input.load(matrix, row, c) * scale);
      }
    }
  }
}

}  // namespace

const void* dequantize_entry() { return reinterpret_cast<const void*>(dequantize_kernel); }

}  // namespace octile::detail
