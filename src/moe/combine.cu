// The weighted sum of each token's rows, and any residual. A thread makes eight outputs.
#include "moe/kernels.h"
#include "sm90/grid.cuh"
#include "sm90/packed_vec8.cuh"

namespace octile::detail {
namespace {

template <DType kType>
__global__ void __launch_bounds__(TokenPieces::kThreads, 3)
    combine_kernel(const __grid_constant__ Combination job, bool pdl) {
  constexpr int kBatch = 16 / element_bytes(kType);  // rows in flight
  const auto [token, col] = TokenPieces{job.tokens, job.hidden}.locate(blockIdx.x, threadIdx.x);
  const int count = job.hidden - col;
  const bool is_whole = count >= kVecSize && job.input.has_aligned_vec8s();
  const int lane = lane_index();
  const bool adds_residual = job.residual.data != nullptr && count > 0;
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  // The rows in flight leave no registers for it to wait in.
  if (adds_residual) {
    prefetch_to_l1(static_cast<const uint8_t*>(job.residual.data) +
                   job.residual.offset(0, token, col) * element_bytes(job.residual.dtype));
  }

  Vec8 sums = {};
  for (int first = 0; first < job.top_k; first += kBatch) {
    // A lane fetches each choice for the whole warp.
    const int slot = first + lane % kBatch;
    const int lane_row = job.row(token, slot);
    const float lane_weight = slot < job.top_k ? job.weights.load(0, token, slot) : 0.0F;
    const unsigned is_kept = __ballot_sync(kAllLanes, lane_row >= 0);
    PackedVec8<kType> parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t offset = job.input.offset(0, __shfl_sync(kAllLanes, lane_row, i), col);
      if ((is_kept >> i & 1) == 0) continue;
      is_whole ? parts[i].load_vector(job.input, offset)
               : parts[i].load_elements(job.input, offset, count);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(kAllLanes, lane_weight, i);
      if ((is_kept >> i & 1) == 0) continue;
#pragma unroll
      for (int j = 0; j < kVecSize; ++j) sums[j] = fmaf(weight, parts[i][j], sums[j]);
    }
  }
  if (adds_residual) {
    Vec8 residual;
    load_partial_vec8(job.residual, token, col, count, residual);
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) sums[j] += residual[j];
  }
  store_partial_vec8(job.output, token, col, count, sums);
}

}  // namespace

const KernelPerType<Combination> kCombineKernels{register_kernel(combine_kernel<DType::kBFloat16>),
                                                 register_kernel(combine_kernel<DType::kFloat16>),
                                                 register_kernel(combine_kernel<DType::kFloat32>)};

}  // namespace octile::detail
