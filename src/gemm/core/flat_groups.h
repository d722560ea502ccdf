// Operands grouped over K that arrive flat: each group a `[rows, k]` matrix in turn. They are
// copied into one matrix in which every group starts a new block and is padded with zeros.
#pragma once

#include "core/groups.h"
#include "core/matrix.h"

namespace octile::detail {

struct Unflattening {
  Matrix flat;  // a single row of e4m3
  Matrix padded;
  Groups groups;
  int rows;
  int total_k;

  /// The byte at `k` within one block of a row of `padded`.
  [[nodiscard]] OCTILE_PORTABLE uint8_t byte(const PaddedBlock& block, int row, int k) const {
    if (k >= block.contents.size()) return 0;
    const int64_t index = int64_t{block.group.begin} * rows + int64_t{row} * block.group.size() +
                          (block.contents.begin - block.group.begin + k);
    return static_cast<const uint8_t*>(flat.data)[index * flat.col_stride];
  }

  [[nodiscard]] OCTILE_PORTABLE uint8_t* padded_block(int row, int block) const {
    return static_cast<uint8_t*>(padded.data) + padded.offset(0, row, block * kBlock);
  }
};

}  // namespace octile::detail
