// What the host hands to the two kernels of an expert layer with few tokens.
//
// Each cluster has one job: a block of one choice's activations, or 64 columns of one token's
// output. A job is made of pieces, each the product of one row with 64 rows of weights: the halves
// of gate and of up, or the token's choices. A unit is one part of a piece's K. The cluster's CTAs
// each take a run of units, and send their sums to the first, which finishes the job.
#pragma once

#include <vector_types.h>

#include <algorithm>

#include "gemm/sm90/pipeline/params.h"
#include "moe/core/steps.h"
#include "runtime/kernel.h"

namespace octile::detail {

/// The line of the kernel table whose mainloop they use.
inline constexpr int kPieceKernel =
    std::ranges::find_if(kKernels, &KernelShape::swapped) - kKernels.begin();
inline constexpr int kPieceCols = kKernels[kPieceKernel].tile().cols;
inline constexpr int kPiecesPerBlock = kBlock / kPieceCols;

/// A Stage for one token. The wgmmas read on past its row, and what they make of that is not used.
struct alignas(kSwizzleBytes) PieceStage {
  uint8_t left[kPieceCols][kStageRowBytes];
  uint8_t right[1][kStageRowBytes];
  float left_scales[kPieceCols];
  float right_scales[kKernels[kPieceKernel].width];
  Barrier full;   // the weights, the token's block and all their scales have landed
  Barrier empty;  // every math warp has read them
};

/// One unit's sums. Each lane of the finishing warp has two columns.
struct UnitSums {
  float2 lanes[kWarpSize];
};

/// The finishing warp reads up to this many pieces at once, whether or not they all exist.
inline constexpr int kPiecesAtOnce = 8;

struct PieceParams {
  /// Of this, only the weights' descriptors, the output, the activation and the layout are set.
  GemmParams gemm;
  TopkIds topk;
  Divisor by_top_k;
  QuantizedMatrix tokens;  // its scales count only if its data are e4m3
  int k;
  EpilogueKind epilogue;

  int units;  // in a job
  int k_splits;
  Divisor by_k_splits;
  Divisor by_k_blocks;
  EvenShares units_of_rank;
  EvenShares blocks_of_part;
  /// A strip of 16 columns starts its sum with part `strip % first_parts`, as SplitK would.
  int first_parts;

  Combination combination;  // for down
};

/// The grids are (a job's CTAs, choices or tokens, jobs across). Jobs on the same weights are thus
/// neighbours, and if several tokens choose one expert, L2 serves all but the first.
extern const Kernel<PieceParams> kGateUpPiecesKernel;
extern const Kernel<PieceParams> kDownPiecesKernel;

}  // namespace octile::detail
