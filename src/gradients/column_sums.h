// Adds up each group's block sums, from its first block to its last, on either back end.
#pragma once

#include "core/groups.h"
#include "core/matrix.h"
#include "runtime/gpu.h"

namespace octile::detail {

struct ColumnSums {
  Groups groups;
  Matrix block_sums;
  Matrix out;

  [[nodiscard]] OCTILE_PORTABLE float sum(Span blocks, int col) const {
    constexpr int kBatch = 16;  // loads in flight
    const auto* sums = static_cast<const float*>(block_sums.data);
    float total = 0;
    for (int first = blocks.begin; first < blocks.end; first += kBatch) {
      float terms[kBatch];
      OCTILE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        terms[i] = first + i < blocks.end ? sums[block_sums.offset(0, first + i, col)] : 0.0F;
      }
      OCTILE_UNROLL
      for (const float term : terms) total += term;
    }
    return total;
  }

  /// Of each window of groups, it takes the one that lane `turn` reads. All lanes call this.
  template <class Lanes>
  OCTILE_PORTABLE void write_column(int col, int turn) const {
    const int rows = groups.extent.rows;
    const bool has_turn = Lanes::index() == turn;
    OffsetReader<Lanes> offsets;
    BlockPacker<Lanes> packer;
    for (int first = 0; first + turn < groups.count; first += Lanes::kCount) {
      Span blocks{0, ceil_div(rows, kBlock)};
      if (groups.is_routed()) {
        const Span own = packer.next(offsets.next_along_k(groups, first + Lanes::index(), rows));
        blocks = {Lanes::from_one(own.begin, has_turn), Lanes::from_one(own.end, has_turn)};
      }
      if (col < groups.extent.cols) out.store(0, first + turn, col, sum(blocks, col));
    }
  }
};

void launch(const Gpu& gpu, const ColumnSums& job, const LaunchOptions& options);

}  // namespace octile::detail
