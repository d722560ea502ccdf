// The quantizer for aligned rows with 1x128 scales. It spreads a few rows over many more CTAs than
// blocks of 128 rows would, and no thread waits for another warp.
#include "quantize/quantization.h"
#include "quantize/rows.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

struct RowQuantization {
  RowOutput out;
  Matrix input;
};

template <DType kType, int kVectors>
__global__ void __launch_bounds__(OwnPart<kVectors>::kThreads)
    quantize_rows_kernel(const __grid_constant__ RowQuantization job, bool pdl) {
  const OwnPart<kVectors> own(job.out);
  const PlainRow<kType, true> input(job.input, own.at);
  const QuantizedRow<true> out(job.out, own.at);
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);

  const auto packed = input.template load_part<kVectors>(own.col, own.count);
  BlockPart<kVectors> part;
#pragma unroll
  for (int i = 0; i < part.kCount; ++i) part[i] = packed[i];
  out.store(own.col, own.count, part, part.amax());
}

template <int kVectors>
KernelPerType<RowQuantization> register_kernels() noexcept {
  return {register_kernel(quantize_rows_kernel<DType::kBFloat16, kVectors>),
          register_kernel(quantize_rows_kernel<DType::kFloat16, kVectors>),
          register_kernel(quantize_rows_kernel<DType::kFloat32, kVectors>)};
}
const KernelPerType<RowQuantization> kBriefKernels = register_kernels<1>();
const KernelPerType<RowQuantization> kBulkKernels = register_kernels<4>();

}  // namespace

bool launch_by_rows(const Gpu& gpu, const Quantization& job, const LaunchOptions& options) {
  const Extent& extent = job.groups.extent;
  if (job.groups.is_routed() || job.transposed.wanted() || job.direct.per_block() ||
      job.gathers() || job.wants_sums() ||
      1.0 * job.matrices * extent.rows * ceil_div(extent.cols, kBlock) > kMaxExtent) {
    return false;
  }
  const RowQuantization rows{{job.matrices, extent.rows, extent.cols, job.direct, job.rule},
                             job.input};
  if (!rows.out.is_aligned_with({&job.input})) return false;
  rows.out.is_bulky()
      ? gpu.launch(kBulkKernels[job.input.dtype], OwnPart<4>::grid(rows.out), rows, options)
      : gpu.launch(kBriefKernels[job.input.dtype], OwnPart<1>::grid(rows.out), rows, options);
  return true;
}

}  // namespace octile::detail
