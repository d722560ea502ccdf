// The quantizers' kernels give each 128x128 block to one CTA.
#pragma once

#include "check/checker.h"
#include "core/quantized.h"
#include "runtime/gpu.h"

namespace octile::detail {

inline constexpr int kQuantizeThreads = 256;
/// Each thread holds an 8x8 patch, so a row or column of the block is spread over this many.
inline constexpr int kPatchesPerSide = kBlock / kVecSize;

inline Grid grid_for(const Checker& check, const BlockGrid& blocks) {
  if (blocks.count() > kMaxExtent) {
    check.fail("x has ", blocks.count(), " blocks of 128 x 128, and at most ", kMaxExtent,
               " are supported; split the call");
  }
  return {blocks.count(), kQuantizeThreads};
}

/// Each CTA reads all the offsets, so with many groups it takes several blocks.
inline Grid spread_over_groups(Grid grid, int groups, const Gpu& gpu, Stream stream) {
  constexpr int kGroupsPerBlock = 128;
  if (groups <= kGroupsPerBlock) return grid;
  const int64_t resident = int64_t{4} * gpu.hardware(stream).sms;
  grid.ctas = lesser(grid.ctas, greater(resident, grid.ctas / ceil_div(groups, kGroupsPerBlock)));
  return grid;
}

}  // namespace octile::detail
