// The CPU's mainloop: one tile's sums.
#pragma once

#include <vector>

#include "gemm/core/kernel_table.h"
#include "gemm/core/problem.h"

namespace octile::detail::cpu {

/// Each K block is decoded to floats, multiplied, scaled and added to FP32 sums, as on the GPU.
/// Vector lanes are tokens, and each adds its products in order of K, so a row's bits depend
/// neither on its neighbours nor on the tile.
class TileProduct {
 public:
  /// In a gated problem, the tile's up columns follow its gate columns.
  TileProduct(const KernelShape& shape, int up_scale_row);

  void compute(const Problem& problem, const Tile& tile);
  /// Adds another part of the same tile's K range.
  void add(const TileProduct& other);

  [[nodiscard]] float sum(int row, int col) const { return sums_[col * padded_rows_ + row]; }

 private:
  void load_block(const Problem& problem, const Tile& tile, int k_block, int depth);

  int halves_;
  int up_scale_row_;
  size_t padded_rows_;
  std::vector<float> tokens_;   // panels of [K][rows of a panel]
  std::vector<float> weights_;  // [col][K]
  std::vector<float> token_scales_;
  std::vector<float> weight_scales_;
  std::vector<float> sums_;  // [col][row]
};

}  // namespace octile::detail::cpu
