// The quantizers' kernels give each 128x128 block to one CTA.
#pragma once

#include "check/checker.h"
#include "core/portable.h"
#include "runtime/gpu.h"

namespace octile::detail {

inline constexpr int kQuantizeThreads = 256;

/// Numbers the 128x128 blocks of a batch of matrices, along their rows.
struct BlockGrid {
  struct Position {
    int matrix;
    int row_block;
    int col_block;
  };

  int matrices;
  int row_blocks;
  int col_blocks;

  [[nodiscard]] constexpr int64_t count() const {
    return int64_t{matrices} * row_blocks * col_blocks;
  }
  [[nodiscard]] OCTILE_PORTABLE Position locate(unsigned block) const {
    const unsigned band = block / col_blocks;
    const unsigned matrix = band / row_blocks;
    return {static_cast<int>(matrix), static_cast<int>(band - matrix * row_blocks),
            static_cast<int>(block - band * col_blocks)};
  }
};

inline Grid grid_for(const Checker& check, const BlockGrid& blocks) {
  if (blocks.count() > kMaxExtent) {
    check.fail("x has ", blocks.count(), " blocks of 128 x 128, and at most ", kMaxExtent,
               " are supported; split the call");
  }
  return {blocks.count(), kQuantizeThreads};
}

}  // namespace octile::detail
