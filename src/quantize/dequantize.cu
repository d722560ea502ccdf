// dequantize: its kernel, its CPU twin and its checks. It is the smallest whole operation, and the
// one to copy for a new one.
#include "check/scales.h"
#include "check/views.h"
#include "octile/quantize.h"
#include "quantize/grid.h"
#include "runtime/parallel.h"
#include "sm90/grid.cuh"
#include "sm90/vec8.cuh"

namespace octile {
namespace detail {
namespace {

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

constexpr int kThreadsPerRow = kBlock / kVecSize;

/// A CTA takes a 128x128 block, 16 rows at a time.
__global__ void __launch_bounds__(kQuantizeThreads)
    dequantize_kernel(const __grid_constant__ Dequantization job, bool pdl) {
  const Matrix& input = job.input.data;
  const Matrix& output = job.output;
  const auto [matrix, row_block, col_block] = job.blocks().locate(blockIdx.x);
  const int col = col_block * kBlock + static_cast<int>(threadIdx.x % kThreadsPerRow) * kVecSize;
  const int first_row = row_block * kBlock + static_cast<int>(threadIdx.x / kThreadsPerRow);
  const int end_row = lesser(job.rows, (row_block + 1) * kBlock);
  const bool is_vector =
      input.has_aligned_vec8s() && output.has_aligned_vec8s() && col + kVecSize <= job.cols;
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);

  for (int row = first_row; row < end_row; row += kQuantizeThreads / kThreadsPerRow) {
    if (is_vector) {
      Vec8 values;
      load_vec8(input.data, input.offset(matrix, row, col), DType::kFloat8E4M3, values);
      const float scale = job.input.scales.at(matrix, row, col_block);
      for (float& value : values) value *= scale;
      store_vec8(output.data, output.offset(matrix, row, col), output.dtype, values);
    } else {
      for (int c = col; c < lesser(col + kVecSize, job.cols); ++c) job.convert(matrix, row, c);
    }
  }
}

const Kernel<Dequantization> kDequantizeKernel = register_kernel(dequantize_kernel);

void dequantize_on_cpu(const Dequantization& job) {
  const int lines = job.matrices * job.rows;
  cpu::parallel_for(lines, cpu::kOperationsPerElement * lines * job.cols, [&](int64_t line) {
    const int matrix = static_cast<int>(line / job.rows);
    const int row = static_cast<int>(line % job.rows);
    for (int col = 0; col < job.cols; ++col) job.convert(matrix, row, col);
  });
}

void run(const Checker& check, const Dequantization& job, const LaunchOptions& options) {
  const Grid grid = grid_for(check, job.blocks());
  if (!check.device().is_cuda()) return dequantize_on_cpu(job);
  Gpu(check.device().index).launch(kDequantizeKernel, grid, job, options);
}

}  // namespace
}  // namespace detail

void dequantize(const Operand& x, const TensorView& out, const LaunchOptions& options) {
  using namespace detail;
  Checker check("dequantize");
  check.tensor("x", x.data, {DType::kFloat8E4M3});
  check.rank("x", x.data, 1, kMaxRank, "[..., rows, K]");
  const ScalesView scales = check_scales(check, {"x", "x's scales"}, x);
  check.tensor("out", out, kPlainTypes);
  check.shape("out", out, x.data);
  check.writable("out", out);
  check.apart("out", out, "x", x.data);
  if (x.scales) check.apart("out", out, "x's scales", *x.scales);
  if (is_empty(out)) return;

  const LeadingAxes axes({&x.data, &out, &scales.values}, scales.row_shift != 0);
  Dequantization job{axes.groups(), axes.rows(), static_cast<int>(out.size(-1)),
                     QuantizedMatrix{as_matrix(x.data), scales.scales()}, as_matrix(out)};
  for (int64_t i = 0; i < axes.launches(); ++i) {
    axes.select(i, {&job.input.data, &job.output, &job.input.scales.values});
    run(check, job, options);
  }
}

}  // namespace octile
