// A thread takes a column, in one of every 32 groups.
#include "gradients/column_sums.h"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    column_sums_kernel(const __grid_constant__ ColumnSums job, bool pdl) {
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  job.write_column<WarpLanes>(static_cast<int>(blockIdx.x * kThreads + threadIdx.x),
                              static_cast<int>(blockIdx.y));
}

const Kernel<ColumnSums> kColumnSumsKernel = register_kernel(column_sums_kernel);

}  // namespace

void launch(const Gpu& gpu, const ColumnSums& job, const LaunchOptions& options) {
  const Grid grid{.ctas = ceil_div(job.groups.extent.cols, kThreads),
                  .threads = kThreads,
                  .y = {lesser(job.groups.count, kWarpSize)}};
  gpu.launch(kColumnSumsKernel, grid, job, options);
}

}  // namespace octile::detail
