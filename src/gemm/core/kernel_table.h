// The GEMM kernels that are compiled. To add one, add a line to kPlainKernels.
#pragma once

#include <array>

#include "core/numeric.h"
#include "gemm/core/tile.h"
#include "gemm/epilogue/kinds.h"

namespace octile::detail {

/// A wgmma multiplies a slab of 64 rows of its left operand by a run of rows of its right one.
inline constexpr int kSlabRows = 64;
inline constexpr int kWarpsPerWarpgroup = 4;
inline constexpr int kWarpRows = kSlabRows / kWarpsPerWarpgroup;

/// Up may start inside a block of 128x128 scales. If it starts on a multiple of one of these, runs
/// of that many columns still share a scale. The short run costs a kernel about 6%.
inline constexpr int kLongScaleRun = 64;
inline constexpr int kShortScaleRun = 16;

enum class Layout : int {
  kPerBlock,  // tokens on the left; 128 weight rows share a scale
  kPerRow,    // tokens on the left; each weight row has its own scale
  kSwapped,   // weights on the left, so that few tokens waste little; any scales
  kOuter,     // as kPerRow, but the tensor cores multiply the scales: faster, to other last bits
};

struct KernelShape {
  Layout layout;
  int warpgroups;  // that multiply
  int slabs;       // of the left operand, for each warpgroup
  int width;       // rows of the right operand, for each warpgroup
  int ctas_per_sm = 1;
  bool is_list = false;
  DType operands = DType::kFloat8E4M3;
  EpilogueKind epilogue = EpilogueKind::kPlain;
  /// Warpgroups divide the right operand, not the left, and stay even however few slabs have rows.
  bool side_by_side = false;
  bool has_short_scale_runs = false;
  /// It takes 16-bit tokens. The planner never ranks it: it stands in for a plan that was chosen.
  bool quantizes_tokens = false;

  [[nodiscard]] constexpr bool swapped() const { return layout == Layout::kSwapped; }
  /// The weights' operand has a run of rows for each part of the weights, such as gate and up.
  [[nodiscard]] constexpr int parts() const { return parts_of(epilogue); }
  [[nodiscard]] constexpr int math_warps() const { return warpgroups * kWarpsPerWarpgroup; }
  [[nodiscard]] constexpr int threads() const {
    return (math_warps() + kWarpsPerWarpgroup) * kWarpSize;
  }
  [[nodiscard]] constexpr int left_rows() const {
    return (side_by_side ? 1 : warpgroups) * slabs * kSlabRows;
  }
  [[nodiscard]] constexpr int right_rows() const {
    return side_by_side ? warpgroups * width : width;
  }

  [[nodiscard]] constexpr int weight_rows() const { return swapped() ? left_rows() : right_rows(); }
  /// How much of the width is left to store.
  [[nodiscard]] constexpr int out_width() const { return swapped() ? width : width / parts(); }
  /// Whether a block of the output is spread over all warps, which must meet to quantize it.
  [[nodiscard]] constexpr bool warps_share_blocks() const {
    return swapped() && epilogue != EpilogueKind::kPlain;
  }

  [[nodiscard]] constexpr TileShape tile() const {
    return swapped() ? TileShape{width, left_rows() / parts(), width}
                     : TileShape{left_rows(), right_rows() / parts(), kSlabRows};
  }

  /// The sums and one step's results must all fit in registers, so the widest tiles take two steps.
  [[nodiscard]] constexpr int mma_width() const {
    return width > (layout == Layout::kOuter ? 128 : 192) ? width / 2 : width;
  }

  /// How many rows of the right operand are sure to share a scale, wherever the tile starts.
  [[nodiscard]] constexpr int rows_per_right_scale() const {
    if (layout != Layout::kPerBlock) return 1;
    if (parts() > 1) return has_short_scale_runs ? kShortScaleRun : kLongScaleRun;
    return lesser(width & -width, kBlock);
  }

  [[nodiscard]] constexpr int sums_per_thread() const { return slabs * width / 2; }

  /// How many output slots hold a warp's share of a tile, in 16 bits.
  [[nodiscard]] constexpr int slots_per_tile() const {
    return swapped() ? 1 : slabs * ceil_div(out_width(), 64);
  }

  /// TMA stores boxes that are 128 bytes wide, and the tile must be as wide as one.
  [[nodiscard]] constexpr bool can_store_by_tma(DType output) const {
    return !swapped() && out_width() * element_bytes(output) >= 128;
  }

  /// Smaller tiles have too few boxes to keep a warp waiting. Other layouts mostly store floats.
  [[nodiscard]] constexpr bool feeder_can_store() const {
    return layout == Layout::kPerBlock && warpgroups > 1 && slots_per_tile() > 1;
  }

  /// Larger tiles would spend more on exchanging their sums than a split saves.
  [[nodiscard]] constexpr bool can_split_k() const {
    return !is_list && left_rows() * right_rows() <= 128 * 192;
  }
  /// Whether the scheduler may cut its tiles in two. Others are one slab high, or are not routed.
  [[nodiscard]] constexpr bool can_halve_tiles() const {
    return layout == Layout::kPerBlock && !is_list && left_rows() > kSlabRows;
  }
  /// Whether it is also compiled as a OneTileConfig. Larger tiles take too long to gain by that.
  [[nodiscard]] constexpr bool has_one_tile_form() const {
    return !is_list && epilogue == EpilogueKind::kPlain &&
           left_rows() * right_rows() <= 128 * 192 && (layout == Layout::kPerBlock || swapped());
  }
  /// Whether it is also compiled as a GatheringConfig. A few tiles of each height are enough.
  [[nodiscard]] constexpr bool has_gathering_form() const {
    if (is_list || quantizes_tokens) return false;
    return swapped() || (layout == Layout::kPerBlock && !has_short_scale_runs &&
                         width % kBlock == 0 && warpgroups <= 2);
  }
  /// Among how many of the CTAs that split K the warps' outputs are dealt.
  [[nodiscard]] constexpr int output_owners(int k_splits) const {
    return warps_share_blocks() ? 1 : k_splits;
  }
};

constexpr KernelShape side_by_side(int slabs, int width) {
  return {.layout = Layout::kPerBlock,
          .warpgroups = 2,
          .slabs = slabs,
          .width = width,
          .side_by_side = true};
}

constexpr KernelShape for_lists(KernelShape shape, DType operands = DType::kFloat8E4M3) {
  shape.is_list = true;
  shape.operands = operands;
  return shape;
}

constexpr KernelShape quantizing(KernelShape shape) {
  shape.quantizes_tokens = true;
  return shape;
}

/// Layout, warpgroups, slabs, width, and how many CTAs share an SM if more than one do.
inline constexpr std::array kPlainKernels = std::to_array<KernelShape>({
    {Layout::kSwapped, 1, 1, 16, 4},
    {Layout::kSwapped, 1, 1, 32, 4},
    {Layout::kPerBlock, 1, 1, 32, 4},
    {Layout::kPerBlock, 1, 1, 64, 3},
    {Layout::kPerBlock, 1, 1, 80, 2},
    {Layout::kPerBlock, 1, 1, 96, 2},
    {Layout::kPerBlock, 1, 1, 128, 2},
    {Layout::kPerBlock, 1, 1, 144, 2},
    {Layout::kPerBlock, 2, 1, 64, 2},
    {Layout::kPerBlock, 2, 1, 80},
    {Layout::kPerBlock, 2, 1, 96},
    {Layout::kPerBlock, 2, 1, 112},
    {Layout::kPerBlock, 2, 1, 128},
    {Layout::kPerBlock, 2, 1, 144},
    {Layout::kPerBlock, 2, 1, 160},
    {Layout::kPerBlock, 2, 1, 192},
    {Layout::kPerBlock, 2, 1, 256},
    {Layout::kPerBlock, 3, 1, 128},
    side_by_side(1, 64),
    side_by_side(1, 80),
    side_by_side(1, 128),
    side_by_side(2, 112),
    side_by_side(2, 128),
    {Layout::kOuter, 2, 1, 128},
    {Layout::kOuter, 2, 1, 192},
    {Layout::kPerRow, 2, 1, 128},
    {Layout::kPerRow, 2, 2, 96},
    {Layout::kPerRow, 3, 1, 128},
    for_lists({Layout::kSwapped, 2, 1, 64}),
    for_lists({Layout::kPerBlock, 2, 1, 128}),
    for_lists({Layout::kPerBlock, 2, 1, 256}),
    for_lists(side_by_side(1, 128)),
    for_lists(side_by_side(2, 128)),
    for_lists({Layout::kPerBlock, 2, 1, 256}, DType::kBFloat16),
    for_lists({Layout::kPerBlock, 2, 1, 256}, DType::kFloat16),
    quantizing({Layout::kSwapped, 1, 1, 16, 2}),
});

/// These are compiled for each epilogue with an activation. Their output is one block wide, so that
/// it can be quantized on the spot.
inline constexpr std::array kActivatingKernels = std::to_array<KernelShape>({
    {Layout::kPerBlock, 1, 1, kBlock},
    {Layout::kPerBlock, 2, 1, kBlock},
    {Layout::kPerRow, 2, 1, kBlock},
    {Layout::kSwapped, 2, 1, 16, 2},
    {Layout::kSwapped, 2, 1, 32},
    {Layout::kSwapped, 2, 1, 64},
});

template <class Visit>
constexpr void for_each_kernel(Visit visit) {
  for (const KernelShape& shape : kPlainKernels) visit(shape);
  for (int position = 1; position < Epilogues::kCount; ++position) {
    for (KernelShape shape : kActivatingKernels) {
      shape.epilogue = EpilogueKind{position};
      (shape.swapped() ? shape.slabs : shape.width) *= shape.parts();
      visit(shape);
      shape.has_short_scale_runs = true;
      if (shape.parts() > 1 && shape.layout == Layout::kPerBlock) visit(shape);
    }
  }
}

inline constexpr int kKernelCount = [] {
  int count = 0;
  for_each_kernel([&](const KernelShape& /*shape*/) { ++count; });
  return count;
}();

inline constexpr auto kKernels = [] {
  std::array<KernelShape, kKernelCount> all{};
  int next = 0;
  for_each_kernel([&](const KernelShape& shape) { all[next++] = shape; });
  return all;
}();

}  // namespace octile::detail
