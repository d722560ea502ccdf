// Operands grouped over K that arrive flat: each group a `[rows, k]` matrix in turn. Unless TMA can
// read the groups where they are, they are copied into one matrix in which every group starts a
// new block and is padded with zeros.
#pragma once

#include "core/groups.h"
#include "core/matrix.h"
#include "sm90/tensor_map.h"

namespace octile::detail {

/// Reads the groups' spans along K, one per lane at a time, as the scheduler will see them.
template <class Lanes>
class FlatSpans {
 public:
  OCTILE_PORTABLE explicit FlatSpans(const Groups& groups) : groups_(groups) {}

  /// For the groups from `first` on, which must follow those of the last call.
  OCTILE_PORTABLE Span next(int first) {
    return offsets_.next_along_k(groups_, first + Lanes::index(), groups_.extent.k_blocks * kBlock);
  }

 private:
  const Groups& groups_;
  OffsetReader<Lanes> offsets_;
};

/// Whether every group lies within data that have `total_k` in all, in rows that TMA can address.
/// Only the device can tell, since a graph may be replayed with other lengths. All lanes call this.
template <class Lanes>
OCTILE_PORTABLE bool flat_groups_suit_tma(const Groups& groups, int total_k) {
  FlatSpans<Lanes> spans(groups);
  unsigned misfits = 0;
  for (int first = 0; first < groups.count; first += Lanes::kCount) {
    const int end = spans.next(first).end;
    if (end % kTmaAlignment != 0 || end > total_k) misfits = 1;
  }
  return Lanes::union_of(misfits) == 0;
}

struct Unflattening {
  Matrix flat;  // a single row of e4m3
  Matrix padded;
  Groups groups;
  int rows;
  int total_k;

  /// Where a row of a group starts among the flat elements.
  [[nodiscard]] OCTILE_PORTABLE int64_t row_start(Span group, int row) const {
    return int64_t{group.begin} * rows + int64_t{row} * group.size();
  }
  /// The same for that row's part of a block.
  [[nodiscard]] OCTILE_PORTABLE int64_t block_start(const PaddedBlock& block, int row) const {
    return row_start(block.group, row) + (block.contents.begin - block.group.begin);
  }

  /// A group where it lies, if the flat elements are contiguous.
  [[nodiscard]] OCTILE_PORTABLE Matrix in_place(Span group) const {
    return {static_cast<uint8_t*>(flat.data) + row_start(group, 0), 0, group.size(), 1, flat.dtype};
  }

  /// The byte at `k` within one block of a row of `padded`.
  [[nodiscard]] OCTILE_PORTABLE uint8_t byte(const PaddedBlock& block, int row, int k) const {
    if (k >= block.contents.size()) return 0;
    return static_cast<const uint8_t*>(flat.data)[(block_start(block, row) + k) * flat.col_stride];
  }

  [[nodiscard]] OCTILE_PORTABLE uint8_t* padded_block(int row, int block) const {
    return static_cast<uint8_t*>(padded.data) + padded.offset(0, row, block * kBlock);
  }
};

}  // namespace octile::detail
