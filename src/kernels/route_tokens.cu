// Quantizes a piece of a token once, and writes it to the rows of all the token's choices.
//
// When there are few choices it sorts them too, which saves a launch: a choice's row is the number
// of choices that come before it, and a warp simply counts them.
#include "kernels/entries.h"
#include "kernels/octet.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kWarps = TokenPieces::kThreads / kWarpSize;
constexpr int kLanesPerBlock = kBlock / kOctet;
constexpr int kBlocksPerPiece = TokenPieces::kCols / kBlock;

/// The choices of earlier experts, and of this expert up to `end_choice`. All lanes call this.
OCTILE_DEVICE int rows_before(const Choices& choices, int expert, int end_choice) {
  int rows = 0;
#pragma unroll 4
  for (int choice = lane_index(); choice < choices.count(); choice += kWarpSize) {
    const int other = choices.expert(choice);
    rows += other >= 0 && other < expert + (choice < end_choice);
  }
  return warp_sum(rows);
}

OCTILE_DEVICE void write_offsets(const Sorting& sorting, int cta) {
  const int expert = cta * kWarps + warp_index();
  if (expert >= sorting.choices.experts) return;
  const int end_row = rows_before(sorting.choices, expert, sorting.choices.count());
  if (lane_index() == 0) sorting.offsets[expert] = end_row;
}

OCTILE_DEVICE void find_rows(const RouteParams& params, int token, bool records, int* rows) {
  const Sorting& sorting = params.job.sorting;
  const Choices& choices = sorting.choices;
  const int first_choice = token * choices.top_k;
  if (!params.sorts) {
    if (threadIdx.x < choices.top_k) rows[threadIdx.x] = sorting.rows[first_choice + threadIdx.x];
    return;
  }
  for (int slot = warp_index(); slot < choices.top_k; slot += kWarps) {
    const int expert = choices.expert(first_choice + slot);
    const int before = rows_before(choices, expert, first_choice + slot);
    if (lane_index() != 0) continue;
    rows[slot] = expert >= 0 ? before : -1;
    if (records) sorting.rows[first_choice + slot] = rows[slot];
  }
}

/// Divides the block that 16 lanes hold by its scale, and returns that.
OCTILE_DEVICE float divide_by_scale(const ScaleRule& rule, Octet& values) {
  uint32_t amax = 0;
#pragma unroll
  for (const float value : values) amax = greater(amax, magnitude_bits(value));
#pragma unroll
  for (int step = 1; step < kLanesPerBlock; step *= 2) {
    amax = greater(amax, __shfl_xor_sync(kAllLanes, amax, step));
  }
  const float scale = rule.scale_for(amax);
  const float inverse = 1.0F / scale;
#pragma unroll
  for (float& value : values) value *= inverse;
  return scale;
}

OCTILE_DEVICE void store_data(const TokenRouting& job, const int* rows, int col, uint2 packed) {
  const Matrix& data = job.output.data;
  uint8_t* in_first_row = static_cast<uint8_t*>(data.data) + data.offset(0, 0, col);
  const auto store_rows = [&](bool is_whole) {
    for (int slot = 0; slot < job.sorting.choices.top_k; ++slot) {
      if (rows[slot] < 0) continue;
      store_e4m3(in_first_row + rows[slot] * data.row_stride, data.col_stride, packed,
                 job.hidden - col, is_whole);
    }
  };
  // Deciding outside the loop matters: the kernel is short of instruction slots, not of bandwidth.
  if (data.has_aligned_octets() && job.hidden - col >= kOctet) return store_rows(true);
  store_rows(false);
}

OCTILE_DEVICE void store_scales(const TokenRouting& job, const int* rows, int first_block,
                                const float* scales) {
  const Matrix& matrix = job.output.scales.values;
  const int block = static_cast<int>(threadIdx.x % kBlocksPerPiece);
  if ((first_block + block) * kBlock >= job.hidden) return;
#pragma unroll 1
  for (int slot = static_cast<int>(threadIdx.x / kBlocksPerPiece); slot < job.sorting.choices.top_k;
       slot += TokenPieces::kThreads / kBlocksPerPiece) {
    if (rows[slot] < 0) continue;
    static_cast<float*>(matrix.data)[matrix.offset(0, rows[slot], first_block + block)] =
        scales[block];
  }
}

OCTILE_DEVICE void zero_unused(const RouteParams& params, int token, int col) {
  const Sorting& sorting = params.job.sorting;
  const int experts = sorting.choices.experts;
  const int used_rows = params.sorts  ? rows_before(sorting.choices, experts, 0)
                        : experts > 0 ? sorting.offsets[experts - 1]
                                      : 0;
  if (col / kBlock * kBlock >= params.job.hidden) return;
  params.job.zero_rows_of(token, used_rows, col / kBlock, lane_index() % kLanesPerBlock,
                          kLanesPerBlock);
}

__global__ void __launch_bounds__(TokenPieces::kThreads, 5)
    route_tokens_kernel(const __grid_constant__ RouteParams params, bool pdl) {
  __shared__ int rows[kMaxTopK];
  __shared__ float scales[kBlocksPerPiece];
  const TokenRouting& job = params.job;
  const TokenPieces pieces{job.sorting.choices.tokens, job.hidden};
  const auto [token, col] = pieces.locate(blockIdx.x, threadIdx.x);
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  if (token >= pieces.tokens)
    return write_offsets(job.sorting, static_cast<int>(blockIdx.x - pieces.count()));

  const int count = job.hidden - col;
  Octet values;
  load_partial_octet(job.input.data, token, col, count, values);
  find_rows(params, token, /*records=*/col < TokenPieces::kCols, rows);
  float scale = 1.0F;
  if (job.quantizes()) {
    scale = divide_by_scale(job.rule, values);
  } else if (count > 0) {
    scale = job.input.scales.at(0, token, col / kBlock);
  }
  if (col % kBlock == 0) scales[threadIdx.x / kLanesPerBlock] = scale;
  __syncthreads();
  if (count > 0) store_data(job, rows, col, pack_e4m3(values));
  store_scales(job, rows, col / TokenPieces::kCols * kBlocksPerPiece, scales);
  if (job.zero_unused) zero_unused(params, token, col);
}

}  // namespace

const void* route_tokens_entry() { return reinterpret_cast<const void*>(route_tokens_kernel); }

}  // namespace octile::detail
