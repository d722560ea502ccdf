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

/// Every choice's expert. Dropped choices sort last, as if they named one more.
struct Keys {
  int keys[RouteParams::kMostChoicesToSort];

  /// All threads call this.
  OCTILE_DEVICE void load(const TopkIds& topk) {
    constexpr int kPerThread = RouteParams::kMostChoicesToSort / TokenPieces::kThreads;
    int experts[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) experts[i] = topk.expert(own_choice(i));
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      keys[own_choice(i)] = experts[i] >= 0 ? experts[i] : topk.experts;
    __syncthreads();
  }

  /// Of `count` choices, those with a lesser key, and those with this key up to `end_choice`. All
  /// lanes call this.
  [[nodiscard]] OCTILE_DEVICE int rows_before(int count, int key, int end_choice) const {
    int rows = 0;
#pragma unroll 2
    for (int choice = lane_index(); choice < count; choice += kWarpSize) {
      rows += keys[choice] < key + (choice < end_choice);
    }
    return warp_sum(rows);
  }

 private:
  OCTILE_DEVICE static int own_choice(int i) {
    return static_cast<int>(i * TokenPieces::kThreads + threadIdx.x);
  }
};

OCTILE_DEVICE void write_offsets(const Sorting& sorting, const Keys& keys, int cta) {
  const int expert = cta * kWarps + warp_index();
  if (expert >= sorting.topk.experts) return;
  const int end_row = keys.rows_before(sorting.topk.count(), expert, sorting.topk.count());
  if (lane_index() == 0) sorting.offsets[expert] = end_row;
}

/// For each of a token's choices, the row to write and an unused row to zero. Either may be -1.
struct Rows {
  int used[kMaxTopK];
  int unused[kMaxTopK];
};

/// Returns whether this thread found an unused row.
OCTILE_DEVICE bool find_rows(const RouteParams& params, const Keys& keys, int token, bool records,
                             Rows& rows) {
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
    const int key = keys.keys[first_choice + slot];
    const int row = keys.rows_before(topk.count(), key, first_choice + slot);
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
  __shared__ Keys keys;
  __shared__ Rows rows;
  __shared__ float scales[kBlocksPerPiece];
  const TokenRouting& job = params.job;
  const TokenPieces pieces{job.sorting.topk.tokens, job.hidden};
  const auto [token, col] = pieces.locate(blockIdx.x, threadIdx.x);
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  const int count = token < pieces.tokens ? job.hidden - col : 0;
  // Unpacking a vector waits for it, so the token is asked for before the choices, and read after.
  const Matrix& input = job.input.data;
  if (params.sorts) {
    if (count > 0) prefetch_to_l1(input.from(token, col).data);
    keys.load(job.sorting.topk);
  }
  if (token >= pieces.tokens)
    return write_offsets(job.sorting, keys, static_cast<int>(blockIdx.x - pieces.count()));

  Part part;
  load_partial_vec8(input, token, col, count, part.vectors[0]);
  const bool found_unused =
      find_rows(params, keys, token, /*records=*/col < TokenPieces::kCols, rows);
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
