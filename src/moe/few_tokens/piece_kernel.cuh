// The roles in a kernel that multiplies pieces, as params.h describes them:
//
//     weight loader, token loader, scale loaders --stages--> math warps --inbox--> finishing warp
//
// A Job says what its pieces are, and what is made of their sums. Every warp makes its own:
//
//     kNeedsOnlyTokensFromPrevious  whether all else may be read while the previous kernel runs
//     piece(index)                  where a piece's operands are
//     read_token(...)               a block of a piece's token
//     finish()                      for one warp of the cluster
#pragma once

#include "gemm/sm90/kernel/mainloop.cuh"
#include "gemm/sm90/kernel/operand_boxes.cuh"
#include "gemm/sm90/kernel/scale_loader.cuh"
#include "moe/few_tokens/inbox.cuh"
#include "moe/few_tokens/token_block.cuh"

namespace octile::detail {

struct PieceConfig : OneTileConfig<kPieceKernel> {
  using Stage = PieceStage;
  struct Loader {
    static constexpr int kStageArrivals = 2;  // the weights' and the token's
  };
  /// The token's scales then come with it, and not from the scale loaders.
  static constexpr bool kQuantizesTokens = true;
};

struct Piece {
  int expert;  // -1 if there is nothing to multiply
  int token_row;
  int first_weight_row;
  int first_scale_row;
  int cols;
};

/// The K blocks of this CTA's units, counting through all the job's pieces.
OCTILE_DEVICE Span own_blocks(const PieceParams& params) {
  const auto start_of = [&](int unit) {
    const auto [piece, part] = params.by_k_splits.divide(unit);
    return static_cast<int>(piece) * params.gemm.groups.extent.k_blocks +
           params.blocks_of_part[part].begin;
  };
  const Span units = params.units_of_rank[cluster_rank()];
  return {start_of(units.begin), start_of(units.end)};
}

/// Calls `visit(piece, tile)` for each piece that this CTA multiplies some of. The tile has that
/// range of K, and the weights' rows as its columns.
template <class Job, class Visit>
OCTILE_DEVICE void for_each_own_piece(const PieceParams& params, const Job& job, Visit visit) {
  const Span blocks = own_blocks(params);
#pragma unroll 1
  for (int next = blocks.begin; next < blocks.end;) {
    const auto [index, first] = params.by_k_blocks.divide(next);
    const Piece piece = job.piece(static_cast<int>(index));
    const int count =
        lesser(params.gemm.groups.extent.k_blocks - static_cast<int>(first), blocks.end - next);
    next += count;
    if (piece.expert < 0) continue;
    visit(piece, Tile{.group = piece.expert,
                      .rows = 1,
                      .first_col = piece.first_weight_row,
                      .cols = piece.cols,
                      .first_k_block = static_cast<int>(first),
                      .k_blocks = count});
  }
}

template <class Job>
OCTILE_DEVICE void load_weights(const PieceParams& params, const Job& job) {
  StageCursor<PieceStage> stage(params.gemm.shared);
  for_each_own_piece(params, job, [&](const Piece& /*piece*/, const Tile& tile) {
    const WeightBoxes<PieceConfig, false> weights(params.gemm, tile);
#pragma unroll 1
    for (int block = 0; block < tile.k_blocks; ++block, stage.advance()) {
      stage.wait_until_empty();
      if (elect_one()) {
        arrive_expecting(stage->full, weights.bytes());
        weights.load(stage->left, k_of<PieceConfig>(tile, block), stage->full);
      }
      __syncwarp();
    }
  });
}

template <class Job>
OCTILE_DEVICE void load_weight_scales(const PieceParams& params, const Job& job) {
  StageCursor<PieceStage> stage(params.gemm.shared);
  const auto scales_of = [&](const Piece& piece, Tile tile) {
    tile.first_col = piece.first_scale_row;
    return TileScales<PieceConfig>(params.gemm, tile);
  };
  // A piece may be too short to hide the wait for the next one's scales.
  for_each_own_piece(params, job, [&](const Piece& piece, const Tile& tile) {
    scales_of(piece, tile).prefetch_weight_scales();
  });
  for_each_own_piece(params, job, [&](const Piece& piece, const Tile& tile) {
    scales_of(piece, tile).fill(stage);
  });
}

/// The warp reads several blocks at once, and then puts each into its stage. It also lets the next
/// kernel start, whose weights then load beside ours.
template <class Job>
OCTILE_DEVICE void load_tokens(const PieceParams& params, const Job& job, bool pdl) {
  constexpr int kBlocksAtOnce = kWarpSize / TokenBlock::kLanes;
  StageCursor<PieceStage> stage(params.gemm.shared);
  const Span blocks = own_blocks(params);
#pragma unroll 1
  for (int first = blocks.begin; first < blocks.end; first += kBlocksAtOnce) {
    const int own = first + lane_index() / TokenBlock::kLanes;
    const auto [index, k_block] = params.by_k_blocks.divide(lesser(own, blocks.end - 1));
    const Piece piece = job.piece(static_cast<int>(index));
    const bool exists = own < blocks.end && piece.expert >= 0;
    wait_for_previous_kernel();
    let_next_kernel_start(pdl);
    const TokenBlock block =
        Job::read_token(params, piece.token_row, static_cast<int>(k_block), exists ? params.k : 0);
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(kAllLanes, exists); lanes != 0; stage.advance()) {
      const unsigned next_lanes = (lanes & -lanes) * ((1U << TokenBlock::kLanes) - 1);
      lanes -= next_lanes;
      stage.wait_until_empty();
      if (next_lanes >> lane_index() & 1) block.store(*stage);
      fence_shared_for_async_reads();
      __syncwarp();
      if (lane_index() == 0) arrive(stage->full);
    }
  }
}

template <class Job>
OCTILE_DEVICE void multiply_units(const PieceParams& params, const Job& job, int warp) {
  Mainloop<PieceConfig> mainloop(params.gemm, warp);
  const Inbox inbox(params);
  const Span units = params.units_of_rank[cluster_rank()];
#pragma unroll 1
  for (int unit = units.begin; unit < units.end; ++unit) {
    const auto [index, part] = params.by_k_splits.divide(unit);
    const bool exists = job.piece(static_cast<int>(index)).expert >= 0;
    PieceConfig::Sums sums;
    mainloop.run({.rows = 1,
                  .cols = kPieceCols,
                  .k_blocks = exists ? params.blocks_of_part[part].size() : 0},
                 sums);
    inbox.send(unit, warp, sums[0]);
  }
  inbox.close(warp);
}

template <class Job>
__global__ void __launch_bounds__(PieceConfig::kThreads, PieceConfig::kCtasPerSm)
    piece_kernel(const __grid_constant__ PieceParams params, bool pdl) {
  constexpr int kTokenWarp = PieceConfig::kMathWarps + kScaleWarps;
  const int warp = warp_index();
  if (warp < PieceConfig::kMathWarps) {
    init_barriers<PieceConfig>(params.gemm, warp);
  } else if (warp == kTokenWarp && lane_index() == 0) {
    prefetch_map(params.gemm.descriptors.weight_maps[0]);
  }
  __syncwarp();
  publish_header<PieceConfig>(params.gemm);
  wait_for_headers<PieceConfig>(params.gemm);
  // L1 may still hold older choices from the same addresses. The wait discards them, and where
  // there is no need to wait, so does the fence.
  Job::kNeedsOnlyTokensFromPrevious ? __threadfence() : wait_for_previous_kernel();
  const Job job(params);

  if (warp < PieceConfig::kMathWarps) {
    multiply_units(params, job, warp);
  } else if (warp < kTokenWarp) {
    load_weight_scales(params, job);
    if (warp == PieceConfig::kMathWarps && cluster_rank() == 0) job.finish();
  } else if (warp == kTokenWarp) {
    load_tokens(params, job, pdl);
  } else {
    load_weights(params, job);
  }
}

}  // namespace octile::detail
