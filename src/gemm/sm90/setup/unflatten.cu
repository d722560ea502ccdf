// Makes flat groups readable by TMA: with maps for each group where their lengths allow it, and
// otherwise by copying them into their padded layout.
#include "gemm/core/map_geometry.h"
#include "gemm/sm90/setup/kernels.h"
#include "gemm/sm90/setup/map_drafts.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kVectorBytes = sizeof(uint4);
constexpr int kLanesPerRow = kBlock / kVectorBytes;
constexpr int kRowsPerPass = UnflattenParams::kThreads / kLanesPerRow;
constexpr int kPasses = kBlock / kRowsPerPass;

/// For one warp.
OCTILE_DEVICE void write_group_maps(const Unflattening& job, const BlankMaps& blanks, int group,
                                    Span span) {
  __shared__ alignas(sizeof(CUtensorMap)) uint8_t draft_bytes[sizeof(CUtensorMap)];
  CUtensorMap& draft = *reinterpret_cast<CUtensorMap*>(draft_bytes);
  const MapGeometry geometry = operand_geometry(job.in_place(span), 1, job.rows, span.size());
  CUtensorMap* maps = static_cast<CUtensorMap*>(job.padded.data) + int64_t{group} * blanks.count;
#pragma unroll 1
  for (int box = 0; box < blanks.count; ++box) {
    copy_as_warp(draft, blanks.maps[box]);
    if (lane_index() == 0) set_geometry(draft, geometry);
    __syncwarp();
    copy_as_warp(maps[box], draft);
  }
}

/// For one warp of each CTA. The CTAs take the groups in turn.
OCTILE_DEVICE void write_maps(const UnflattenParams& params) {
  const Groups& groups = params.operands[0].groups;
  FlatSpans<WarpLanes> spans(groups);
  int group = static_cast<int>(blockIdx.x);
  for (int first = 0; group < groups.count; first += kWarpSize) {
    const Span own = spans.next(first);
    for (; group < lesser(first + kWarpSize, groups.count); group += static_cast<int>(gridDim.x)) {
      const bool is_mine = group == first + lane_index();
      const Span span{WarpLanes::from_one(own.begin, is_mine),
                      WarpLanes::from_one(own.end, is_mine)};
#pragma unroll 1
      for (int i = 0; i < 2; ++i)
        write_group_maps(params.operands[i], params.blanks[i], group, span);
    }
  }
  release_maps();
}

/// The first `count` of the bytes that start `shift` into two consecutive vectors, and then zeros.
OCTILE_DEVICE uint4 extract(uint4 low, uint4 high, unsigned shift, int count) {
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t kept = __funnelshift_lc(~0U, 0, 8 * greater(count - 4 * i, 0));
    words[i] = __funnelshift_r(words[i], words[i + 1], 8 * (shift & 3)) & kept;
  }
  return {words[0], words[1], words[2], words[3]};
}

/// A thread's share of a K block of some rows: one vector in every kRowsPerPass rows.
struct Share {
  PaddedBlock block;
  int k_block;
  int first_row;
  int k;

  [[nodiscard]] OCTILE_DEVICE uint4& target(const Unflattening& job, int row) const {
    return *reinterpret_cast<uint4*>(job.padded_block(row, k_block) + k);
  }
};

/// Rows start at any address, so this loads the aligned vectors on both sides.
OCTILE_DEVICE void copy_by_vectors(const Unflattening& job, const Share& share) {
  const int count = share.block.contents.size() - share.k;
  uint4 low[kPasses] = {};
  uint4 high[kPasses] = {};
  unsigned shifts[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = share.first_row + pass * kRowsPerPass;
    const uint8_t* source =
        static_cast<const uint8_t*>(job.flat.data) + job.block_start(share.block, row) + share.k;
    shifts[pass] = reinterpret_cast<uintptr_t>(source) % kVectorBytes;
    const auto* vectors = reinterpret_cast<const uint4*>(source - shifts[pass]);
    const bool is_wanted = row < job.rows && count > 0;
    if (is_wanted) low[pass] = vectors[0];
    if (is_wanted && shifts[pass] != 0) high[pass] = vectors[1];
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = share.first_row + pass * kRowsPerPass;
    if (row < job.rows)
      share.target(job, row) = extract(low[pass], high[pass], shifts[pass], count);
  }
}

OCTILE_DEVICE void copy_by_bytes(const Unflattening& job, const Share& share) {
  const int end_row = lesser(share.first_row + kBlock, job.rows);
#pragma unroll 1
  for (int row = share.first_row; row < end_row; row += kRowsPerPass) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kVectorBytes; ++i) {
      words[i / 4] |= uint32_t{job.byte(share.block, row, share.k + i)} << (i % 4 * 8);
    }
    share.target(job, row) = {words[0], words[1], words[2], words[3]};
  }
}

/// Whether the vectors around a K block of these rows all lie within the data.
OCTILE_DEVICE bool has_vectors(const Unflattening& job, const PaddedBlock& block, Span rows) {
  return job.flat.col_stride == 1 && job.block_start(block, rows.begin) >= kVectorBytes &&
         job.block_start(block, rows.end - 1) + kBlock + kVectorBytes <=
             int64_t{job.rows} * job.total_k;
}

/// A CTA takes a K block of 128 rows at a time.
OCTILE_DEVICE void copy_groups(const Unflattening& job) {
  const BlockGrid grid{1, job.groups.extent.k_blocks, ceil_div(job.rows, kBlock)};
  const int thread = static_cast<int>(threadIdx.x);
  PaddedBlockFinder<WarpLanes> finder;
  for (int64_t index = blockIdx.x; index < grid.count(); index += gridDim.x) {
    const auto [matrix, k_block, row_block] = grid.locate(index);
    const Span rows{row_block * kBlock, lesser((row_block + 1) * kBlock, job.rows)};
    const Share share{finder.find(job.groups, job.total_k, k_block), k_block,
                      rows.begin + thread / kLanesPerRow, thread % kLanesPerRow * kVectorBytes};
    has_vectors(job, share.block, rows) ? copy_by_vectors(job, share) : copy_by_bytes(job, share);
  }
}

__global__ void __launch_bounds__(UnflattenParams::kThreads, 4)
    unflatten_kernel(const __grid_constant__ UnflattenParams params, bool pdl) {
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  const Unflattening& tokens = params.operands[0];
  if (params.blanks[0].count > 0 &&
      flat_groups_suit_tma<WarpLanes>(tokens.groups, tokens.total_k)) {
    if (warp_index() == 0) write_maps(params);
    return;
  }
#pragma unroll 1
  for (const Unflattening& job : params.operands) copy_groups(job);
}

}  // namespace

const Kernel<UnflattenParams> kUnflattenKernel = register_kernel(unflatten_kernel);

}  // namespace octile::detail
