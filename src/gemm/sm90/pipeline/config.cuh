// A line of the kernel table, as the compile-time constants that the kernel's parts share.
#pragma once

#include "gemm/sm90/pipeline/params.h"
#include "sm90/warp.cuh"

namespace octile::detail {

struct TmaLoader;
struct GatherLoader;

template <int kKernel>
struct Config {
  static constexpr KernelShape kShape = kKernels[kKernel];
  using Stage = detail::Stage<kKernel>;
  /// How the operands reach a stage. tma_loader.cuh says what a loader provides.
  using Loader = TmaLoader;
  /// What is made of the sums: one of gemm/epilogue/kinds.h.
  using Epilogue = EpilogueOf<kShape.epilogue>;

  static constexpr bool kSwapped = kShape.swapped();
  static constexpr bool kIsOuter = kShape.layout == Layout::kOuter;
  static constexpr bool kReadsColumnScales = kSwapped || kShape.layout == Layout::kPerRow;
  static constexpr bool kSideBySide = kShape.side_by_side;
  static constexpr bool kHasShortScaleRuns = kShape.has_short_scale_runs;
  static constexpr bool kIsList = kShape.is_list;
  static constexpr bool kHasOneTile = false;
  static constexpr bool kGathers = false;
  static constexpr bool kHasActivation = kShape.epilogue != EpilogueKind::kPlain;
  static constexpr int kParts = Epilogue::kParts;
  static constexpr bool kQuantizesTokens = kShape.quantizes_tokens;
  static constexpr bool kWarpsShareBlocks = kShape.warps_share_blocks();
  static constexpr bool kCanSplitK = kShape.can_split_k();
  static constexpr bool kCanHalveTiles = kShape.can_halve_tiles();
  static constexpr bool kFeederCanStore = kShape.feeder_can_store();
  template <DType kOutput>
  static constexpr bool kCanStoreByTma = kShape.can_store_by_tma(kOutput);
  static constexpr DType kOperands = kShape.operands;

  static constexpr int kMathWarpgroups = kShape.warpgroups;
  static constexpr int kMathWarps = kShape.math_warps();
  static constexpr int kThreads = kShape.threads();
  static constexpr int kCtasPerSm = kShape.ctas_per_sm;

  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kWidth = kShape.width;
  static constexpr int kOutWidth = kShape.out_width();
  static constexpr int kMmaWidth = kShape.mma_width();
  static constexpr int kRowsPerRightScale = kShape.rows_per_right_scale();
  static constexpr int kSlotsPerTile = kShape.slots_per_tile();
  static constexpr int kTileRows = kShape.tile().rows;
  static constexpr int kTileCols = kShape.tile().cols;
  static constexpr int kRowUnit = kShape.tile().row_unit;
  static_assert(2 * kTileRows / kRowUnit < 32, "the scheduler has a bit for each height class");

  // Every thread starts with an equal share of the SM's registers. The producer warpgroup then
  // gives most of its share to the math warpgroups.
  static constexpr int kLaunchRegisters = 65536 / kCtasPerSm / kThreads / 8 * 8;
  static constexpr int kProducerRegisters = kMathWarpgroups == 3 && kReadsColumnScales ? 32
                                            : kCtasPerSm > 1                           ? 48
                                                                                       : 56;
  static constexpr int kMathRegisters =
      lesser(232, (kLaunchRegisters * (kMathWarpgroups + 1) - kProducerRegisters) /
                      kMathWarpgroups / 8 * 8);
  static constexpr bool kMovesRegisters = kMathRegisters > kLaunchRegisters;

  /// Which warps zero the rows of no group. Any code after the math warps' last tile delays the end
  /// of every launch, by as much as 2% of a small product, so they do it only if the others lack
  /// the registers.
  static constexpr bool kScaleWarpsZeroRows = kShape.layout != Layout::kPerRow;

  /// One math thread's share of a tile, in wgmma's layout (see sm90/wgmma.cuh).
  using SlabSums = float[kWidth / 2];
  using Sums = SlabSums[kSlabs];

  // The kernel reads these only from here, so that specialized.cuh can make them constants.
  OCTILE_DEVICE static const Plan& plan(const GemmParams& params) { return params.plan; }
  OCTILE_DEVICE static const SharedLayout& shared(const GemmParams& params) {
    return params.shared;
  }
  OCTILE_DEVICE static const Groups& groups(const GemmParams& params) { return params.groups; }
  /// For a whole warp.
  OCTILE_DEVICE static int k_blocks(const Tile& tile) { return uniform(tile.k_blocks); }

  OCTILE_DEVICE static const Descriptors& descriptors(const GemmParams& params, const Tile& tile) {
    if constexpr (kIsList) {
      return params.list[greater(tile.group, 0)];
    } else {
      return params.descriptors;
    }
  }

  /// Where a math warp's rows of its `slab`-th slab start in the left operand. Stacked
  /// warpgroups take slabs in turn, so that a part-filled tile still keeps them all busy.
  OCTILE_DEVICE static int first_left_row(int warp, int slab) {
    if (kSideBySide) return slab * kSlabRows + warp % kWarpsPerWarpgroup * kWarpRows;
    return slab * kMathWarpgroups * kSlabRows + warp * kWarpRows;
  }
  OCTILE_DEVICE static int first_warpgroup_row(int warp) {
    return first_left_row(warp / kWarpsPerWarpgroup * kWarpsPerWarpgroup, 0);
  }
  OCTILE_DEVICE static int first_right_row(int warp) {
    return kSideBySide ? warp / kWarpsPerWarpgroup * kWidth : 0;
  }

  /// The tile, less the columns that belong to other warpgroups.
  OCTILE_DEVICE static Tile share_of(Tile tile, int warp) {
    if (kSideBySide) {
      tile.first_col += first_right_row(warp);
      tile.cols = clamp(tile.cols - first_right_row(warp), 0, int{kWidth});
    }
    return tile;
  }

  /// How many rows of the left operand have outputs to compute.
  OCTILE_DEVICE static int left_rows(const Tile& tile) {
    if (tile.rows == 0 || tile.cols == 0) return 0;
    return kSwapped ? tile.cols : tile.rows;
  }
};

/// For a single matrix, with a CTA for each tile. A CTA starts with cold caches, and fetching its
/// instructions takes longer than running them. So a short product gains by doing without the
/// scheduler, the ring of tiles and all else that it does not need.
template <int kKernel>
struct OneTileConfig : Config<kKernel> {
  static constexpr bool kHasOneTile = true;
  static constexpr bool kFeederCanStore = false;

  OCTILE_DEVICE static Plan plan(const GemmParams& params) {
    Plan plan = params.plan;
    plan.output_buffer = OutputBuffer::kInStages;
    return plan;
  }
};

/// For tokens that are picked by index.
template <int kKernel>
struct GatheringConfig : Config<kKernel> {
  using Loader = GatherLoader;
  static constexpr bool kGathers = true;
};

template <class Config>
OCTILE_DEVICE Tiling tiling_of(const GemmParams& params) {
  return {{Config::kTileRows, Config::kTileCols, Config::kRowUnit},
          Config::plan(params).cluster,
          Config::plan(params).band};
}

}  // namespace octile::detail
