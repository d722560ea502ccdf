// The quantizer. A CTA reads a 128x128 block once, and writes it from its registers.
#include "quantize/patches.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

/// `source` is the block's rows in the input, or in `job.gather`.
template <DType kType, bool kGathers = false>
OCTILE_DEVICE void quantize_block(const Quantization& job, BlockGrid::Position block, Span source) {
  __shared__ PatchMemory shared;
  if (source.size() == 0) return;
  const PatchCorner corner = PatchCorner::own();
  const int rows = source.size() - corner.row;
  const int col = block.col_block * kBlock + corner.col;
  const int cols = job.groups.extent.cols - col;
  Patch<kType> patch;
  if constexpr (kGathers) {
    int from[kVecSize];
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      from[i] = job.gather.at(i < rows ? source.begin + corner.row + i : -1);
    }
    load_patch(
        patch, job.input, cols, [&](int i) { return from[i] >= 0; },
        [&](int i) { return job.input.offset(0, from[i], col); });
  } else {
    const int64_t offset = job.input.offset(block.matrix, source.begin + corner.row, col);
    load_patch(patch, job.input, offset, rows, cols);
  }
  quantize_patches(patch, job, block, source, shared);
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
template <DType kType, bool kGathers>
__global__ void __launch_bounds__(kQuantizeThreads, kCtasPerSm<kType>)
    quantize_groups_kernel(const __grid_constant__ Quantization job, bool pdl) {
  const Groups& groups = job.groups;
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  const int thread = static_cast<int>(threadIdx.x);
  if (job.zeroes_rows_past_offsets()) {
    const int end = last_end<WarpLanes>(groups, groups.extent.rows);
#pragma unroll 1
    for (unsigned index = blockIdx.x; end < groups.extent.rows && index < job.blocks().count();
         index += gridDim.x) {
      job.zero_direct(job.blocks().locate(index), end, thread, kQuantizeThreads);
    }
  }
  PaddedBlockFinder<WarpLanes> finder;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < job.blocks().count(); index += gridDim.x) {
    const BlockGrid::Position block = job.blocks().locate(index);
    const Span source = job.source_rows(block, finder);
    if (groups.zero_unused) job.zero_unused(block, source, thread, kQuantizeThreads);
    quantize_block<kType, kGathers>(job, block, source);
  }
}

template <bool kGathers>
KernelPerType<Quantization> register_groups_kernels() noexcept {
  return {register_kernel(quantize_groups_kernel<DType::kBFloat16, kGathers>),
          register_kernel(quantize_groups_kernel<DType::kFloat16, kGathers>),
          register_kernel(quantize_groups_kernel<DType::kFloat32, kGathers>)};
}

}  // namespace

const KernelPerType<Quantization> kQuantizeKernels{
    register_kernel(quantize_kernel<DType::kBFloat16>),
    register_kernel(quantize_kernel<DType::kFloat16>),
    register_kernel(quantize_kernel<DType::kFloat32>)};

const KernelPerType<Quantization> kQuantizeGroupsKernels = register_groups_kernels<false>();
const KernelPerType<Quantization> kQuantizeGatheredKernels = register_groups_kernels<true>();

}  // namespace octile::detail
