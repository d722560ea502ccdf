// Quantizes a piece of a token once, and writes it to the rows of all the token's choices.
//
// When there are few choices it sorts them too, which saves a launch: a choice's row is the number
// of choices that come before it, and a warp simply counts them.
#include "moe/kernels.h"
#include "sm90/block_part.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

using Part = BlockPart<1>;

constexpr int kWarps = TokenPieces::kThreads / kWarpSize;
constexpr int kBlocksPerPiece = TokenPieces::kCols / kBlock;

/// Dropped choices sort last, as if they named one more expert.
OCTILE_DEVICE int sorting_key(const TopkIds& topk, int choice) {
  const int expert = topk.expert(choice);
  return expert >= 0 ? expert : topk.experts;
}

/// The choices with a lesser key, and those with this key up to `end_choice`. All lanes call this.
OCTILE_DEVICE int rows_before(const TopkIds& topk, int key, int end_choice) {
  int rows = 0;
#pragma unroll 4
  for (int choice = lane_index(); choice < topk.count(); choice += kWarpSize) {
    rows += sorting_key(topk, choice) < key + (choice < end_choice);
  }
  return warp_sum(rows);
}

OCTILE_DEVICE void write_offsets(const Sorting& sorting, int cta) {
  const int expert = cta * kWarps + warp_index();
  if (expert >= sorting.topk.experts) return;
  const int end_row = rows_before(sorting.topk, expert, sorting.topk.count());
  if (lane_index() == 0) sorting.offsets[expert] = end_row;
}

/// The first product takes the experts in their order, and memory would idle until it starts.
OCTILE_DEVICE void prefetch_weights(const RouteParams& params, int cta) {
  const TopkIds& topk = params.job.sorting.topk;
  if (warp_index() != 0) return;
  int expert = -1;
  for (int rank = 0; rank <= cta / params.chunks_per_expert; ++rank) {
    int least = topk.experts;
#pragma unroll 4
    for (int choice = lane_index(); choice < topk.count(); choice += kWarpSize) {
      if (const int key = sorting_key(topk, choice); key > expert) least = lesser(least, key);
    }
    expert = __reduce_min_sync(kAllLanes, least);
  }
  if (expert < topk.experts && lane_index() == 0)
    params.weights.with_chunk(expert, cta % params.chunks_per_expert, prefetch_range_to_l2);
}

/// For each of a token's choices, the row to write and an unused row to zero. Either may be -1.
struct Rows {
  int used[kMaxTopK];
  int unused[kMaxTopK];
};

/// Returns whether this thread found an unused row.
OCTILE_DEVICE bool find_rows(const RouteParams& params, int token, bool records, Rows& rows) {
  const Sorting& sorting = params.job.sorting;
  const TopkIds& topk = sorting.topk;
  const int first_choice = token * topk.top_k;
  if (!params.sorts) {
    if (threadIdx.x >= topk.top_k) return false;
    const int choice = first_choice + static_cast<int>(threadIdx.x);
    const int used_rows = topk.experts > 0 ? sorting.offsets[topk.experts - 1] : 0;
    rows.used[threadIdx.x] = sorting.rows[choice];
    rows.unused[threadIdx.x] = choice >= used_rows ? choice : -1;
    return choice >= used_rows;
  }
  bool has_unused = false;
  for (int slot = warp_index(); slot < topk.top_k; slot += kWarps) {
    const int key = sorting_key(topk, first_choice + slot);
    const int row = rows_before(topk, key, first_choice + slot);
    const bool is_dropped = key == topk.experts;
    has_unused |= is_dropped;
    if (lane_index() != 0) continue;
    rows.used[slot] = is_dropped ? -1 : row;
    rows.unused[slot] = is_dropped ? row : -1;
    if (records) sorting.rows[first_choice + slot] = rows.used[slot];
  }
  return has_unused;
}

OCTILE_DEVICE void store_data(const TokenRouting& job, const int* rows, int col, uint2 packed) {
  const Matrix& data = job.output.data;
  uint8_t* in_first_row = static_cast<uint8_t*>(data.data) + data.offset(0, 0, col);
  const auto store_rows = [&](bool is_whole) {
    for (int slot = 0; slot < job.sorting.topk.top_k; ++slot) {
      if (rows[slot] < 0) continue;
      store_e4m3(in_first_row + rows[slot] * data.row_stride, data.col_stride, packed,
                 job.hidden - col, is_whole);
    }
  };
  // Deciding outside the loop matters: the kernel is short of instruction slots, not of bandwidth.
  if (data.has_aligned_vec8s() && job.hidden - col >= kVecSize) return store_rows(true);
  store_rows(false);
}

OCTILE_DEVICE void store_scales(const TokenRouting& job, const int* rows, int first_block,
                                const float* scales) {
  const Matrix& matrix = job.output.scales.values;
  const int block = static_cast<int>(threadIdx.x % kBlocksPerPiece);
  if ((first_block + block) * kBlock >= job.hidden) return;
#pragma unroll 1
  for (int slot = static_cast<int>(threadIdx.x / kBlocksPerPiece); slot < job.sorting.topk.top_k;
       slot += TokenPieces::kThreads / kBlocksPerPiece) {
    if (rows[slot] < 0) continue;
    static_cast<float*>(matrix.data)[matrix.offset(0, rows[slot], first_block + block)] =
        scales[block];
  }
}

OCTILE_DEVICE void zero_unused(const TokenRouting& job, const int* rows, int block) {
  if (block * kBlock >= job.hidden) return;
#pragma unroll 1
  for (int slot = 0; slot < job.sorting.topk.top_k; ++slot) {
    if (rows[slot] < 0) continue;
    job.zero_block(rows[slot], block, lane_index() % Part::kLanes, Part::kLanes);
  }
}

__global__ void __launch_bounds__(TokenPieces::kThreads, 5)
    route_tokens_kernel(const __grid_constant__ RouteParams params, bool pdl) {
  __shared__ Rows rows;
  __shared__ float scales[kBlocksPerPiece];
  const TokenRouting& job = params.job;
  const TokenPieces pieces{job.sorting.topk.tokens, job.hidden};
  const auto [token, col] = pieces.locate(blockIdx.x, threadIdx.x);
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  if (token >= pieces.tokens) {
    const int cta = static_cast<int>(blockIdx.x - pieces.count());
    const int offset_ctas = ceil_div(job.sorting.topk.experts, kWarps);
    return cta < offset_ctas ? write_offsets(job.sorting, cta)
                             : prefetch_weights(params, cta - offset_ctas);
  }

  const int count = job.hidden - col;
  Part part;
  load_partial_vec8(job.input.data, token, col, count, part.vectors[0]);
  const bool found_unused = find_rows(params, token, /*records=*/col < TokenPieces::kCols, rows);
  float scale = 1.0F;
  if (job.quantizes()) {
    scale = part.divide_by_scale(job.rule);
  } else if (count > 0) {
    scale = job.input.scales.at(0, token, col / kBlock);
  }
  if (col % kBlock == 0) scales[threadIdx.x / Part::kLanes] = scale;
  const bool has_unused = __syncthreads_or(found_unused);
  if (count > 0) store_data(job, rows.used, col, pack_e4m3(part.vectors[0]));
  store_scales(job, rows.used, col / TokenPieces::kCols * kBlocksPerPiece, scales);
  if (has_unused && job.zero_unused) zero_unused(job, rows.unused, col / kBlock);
}

}  // namespace

const Kernel<RouteParams> kRouteTokensKernel = register_kernel(route_tokens_kernel);

}  // namespace octile::detail
