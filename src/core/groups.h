// Every kind of GEMM is a sequence of groups, each a small dense product. This file reads that
// sequence from the routing, and is where bad routing values are made harmless.
#pragma once

#include "core/portable.h"

namespace octile::detail {

struct Extent {
  int rows = 0;
  int cols = 0;
  int k_blocks = 0;
};

/// An expert id for each row.
struct RowIds {
  const int* ids;
  int64_t stride;
  int rows;
  int groups;

  /// -1 for an id whose row is skipped.
  [[nodiscard]] OCTILE_PORTABLE int group_of(int id) const {
    return 0 <= id && id < groups ? id : -1;
  }
  /// The same for a row, which need not exist.
  [[nodiscard]] OCTILE_PORTABLE int at(int row) const {
    return group_of(0 <= row && row < rows ? ids[row * stride] : -1);
  }
};

/// Consecutive rows with one expert id.
struct RowRun {
  int begin;
  int end;
  int group;
};

/// What a set-up pass makes of RowIds: a count, and then the runs in order of their rows.
struct RowRuns {
  int* count;
  RowRun* runs;

  static constexpr int64_t bytes(int64_t rows) { return (rows + 1) * int64_t{sizeof(RowRun)}; }
  OCTILE_PORTABLE static RowRuns at(const void* memory) {
    auto* slots = static_cast<RowRun*>(const_cast<void*>(memory));
    return {&slots->begin, slots + 1};
  }
};

enum class Grouping : int {
  kUniform,   // dense or batched: every group has the full extent
  kOffsets,   // `routing` holds end rows
  kCounts,    // `routing` holds the rows in use
  kRuns,      // `routing` is a RowRuns
  kKOffsets,  // `routing` holds unpadded ends along K
  kList,      // `routing` is an array of Extent
};

struct Groups {
  Grouping grouping = Grouping::kUniform;
  int count = 1;
  Extent extent;  // no group reaches past it
  const void* routing = nullptr;
  int64_t routing_stride = 1;
  int alignment = 1;
  bool zero_padding = false;
  bool zero_unused = false;        // whether the results that no group covers are zeroed
  bool skips_empty_sums = false;   // a group with no K would only add zeros
  bool holds_lengths = false;      // with kKOffsets: the groups' lengths, instead of their ends
  bool is_sorted = false;          // whether those with the tallest tiles are worked on first
  bool halves_last_round = false;  // whether its tiles are cut in two, if that employs idle CTAs

  [[nodiscard]] OCTILE_PORTABLE bool is_routed() const { return grouping != Grouping::kUniform; }
  [[nodiscard]] OCTILE_PORTABLE int value(int group) const {
    return static_cast<const int*>(routing)[group * routing_stride];
  }
};

struct Group {
  int index = 0;  // selects the matrix in every batched tensor, or the problem in a list
  int first_row = 0;
  int first_k_block = 0;
  Extent extent;
  int padding_rows = 0;  // rows after the group that are to be zeroed
};

struct Span {
  int begin;
  int end;

  [[nodiscard]] OCTILE_PORTABLE int size() const { return end - begin; }
};

/// Turns end offsets into spans that stay within a limit and never overlap, whatever the values.
template <class Lanes>
class OffsetReader {
 public:
  /// Each lane passes the next group's end offset. Past the last group, any value will do.
  OCTILE_PORTABLE Span next(int end_offset, int limit, int alignment) {
    const int end = greater(Lanes::running_max(clamp(end_offset, 0, limit)), passed_);
    int begin = Lanes::from_previous(end, passed_);
    if (alignment > 1) begin = round_up(begin, alignment);  // a slow division
    passed_ = Lanes::from_last(end);
    return {begin, greater(begin, end)};
  }

  /// The same along K, where `groups` may hold lengths.
  OCTILE_PORTABLE Span next_along_k(const Groups& groups, int position, int limit) {
    int value = position < groups.count ? groups.value(position) : 0;
    if (groups.holds_lengths)
      value = passed_ + Lanes::running_sum(clamp(value, 0, limit - passed_));
    return next(value, limit, 1);
  }

 private:
  int passed_ = 0;
};

/// Lays spans out one after another, each padded to whole blocks.
template <class Lanes>
class BlockPacker {
 public:
  /// Returns the span's blocks.
  OCTILE_PORTABLE Span next(Span span) {
    const int blocks = ceil_div(span.size(), kBlock);
    const int end = passed_ + Lanes::running_sum(blocks);
    passed_ = Lanes::from_last(end);
    return {end - blocks, end};
  }

 private:
  int passed_ = 0;
};

/// One block of groups laid out by a BlockPacker, in the positions that they had before.
struct PaddedBlock {
  Span group{0, 0};
  Span contents{0, 0};  // empty for a block past the last group
};

/// Finds padded blocks. They must be asked for in ascending order, since it never reads back, and
/// so any number of them cost one pass over the groups.
template <class Lanes>
class PaddedBlockFinder {
 public:
  /// `groups` holds end offsets, of which `limit` is the largest possible. All lanes call this.
  OCTILE_PORTABLE PaddedBlock find(const Groups& groups, int limit, int block) {
    for (; first_ < groups.count; first_ += Lanes::kCount) {
      OffsetReader<Lanes> offsets = offsets_;
      BlockPacker<Lanes> packer = packer_;
      const Span group = offsets.next_along_k(groups, first_ + Lanes::index(), limit);
      const Span blocks = packer.next(group);
      if (block < Lanes::from_last(blocks.end)) {
        const bool is_mine = blocks.begin <= block && block < blocks.end;
        const Span found{Lanes::from_one(group.begin, is_mine),
                         Lanes::from_one(group.end, is_mine)};
        const int begin = found.begin + (block - Lanes::from_one(blocks.begin, is_mine)) * kBlock;
        return {found, {begin, lesser(begin + kBlock, found.end)}};
      }
      offsets_ = offsets;
      packer_ = packer;
    }
    return {};
  }

 private:
  // As they were at the start of the window that held the last block.
  int first_ = 0;
  OffsetReader<Lanes> offsets_;
  BlockPacker<Lanes> packer_;
};

/// Where the last group ends, for `groups` that hold end offsets. All lanes call this.
template <class Lanes>
OCTILE_PORTABLE int last_end(const Groups& groups, int limit) {
  if (groups.count > 0 && groups.value(groups.count - 1) >= limit) return limit;
  int end = 0;
  for (int position = Lanes::index(); position < groups.count; position += Lanes::kCount) {
    end = greater(end, groups.value(position));
  }
  return lesser(Lanes::from_last(Lanes::running_max(end)), limit);
}

/// Reads the groups in order, one per lane at a time.
template <class Lanes>
class GroupReader {
 public:
  OCTILE_PORTABLE explicit GroupReader(const Groups& groups)
      : groups_(groups),
        count_(groups.grouping == Grouping::kRuns ? *RowRuns::at(groups.routing).count
                                                  : groups.count) {}

  [[nodiscard]] OCTILE_PORTABLE bool done() const { return first_ >= count_; }

  OCTILE_PORTABLE void skip_all() { first_ = count_; }

  OCTILE_PORTABLE void restart() {
    first_ = 0;
    rows_read_ = 0;
    offsets_ = {};
    packer_ = {};
  }

  /// Lanes past the last group get one without rows.
  OCTILE_PORTABLE Group next() {
    const int position = first_ + Lanes::index();
    const bool exists = position < count_;
    first_ += Lanes::kCount;

    Group group{.index = position, .extent = groups_.extent};
    const int rows = groups_.extent.rows;
    if (groups_.grouping == Grouping::kOffsets) {
      const int end = exists ? groups_.value(position) : rows;
      take_rows(group, offsets_.next(end, rows, groups_.alignment), rows);
    } else if (groups_.grouping == Grouping::kKOffsets) {
      take_k_blocks(group);
    } else if (!exists) {
      return {};
    } else if (groups_.grouping == Grouping::kCounts) {
      take_rows(group, {0, clamp(groups_.value(position), 0, rows)}, rows);
    } else if (groups_.grouping == Grouping::kRuns) {
      const RowRun* run = RowRuns::at(groups_.routing).runs + position;
      group.index = run->group;
      take_rows(group, {run->begin, run->end}, position + 1 < count_ ? run[1].begin : rows);
    } else if (groups_.grouping == Grouping::kList) {
      group.extent = static_cast<const Extent*>(groups_.routing)[position];
    }
    if (!exists) return {};
    rows_read_ += group.extent.rows;
    return group;
  }

  /// Once it is done: whether routed rows leave none of the output out. All lanes call this.
  [[nodiscard]] OCTILE_PORTABLE bool covers_all_rows() const {
    const int matrices = groups_.grouping == Grouping::kCounts ? count_ : 1;
    return Lanes::sum(rows_read_) == matrices * groups_.extent.rows;
  }

 private:
  OCTILE_PORTABLE void take_rows(Group& group, Span rows, int padding_limit) const {
    group.first_row = rows.begin;
    group.extent.rows = rows.size();
    if (groups_.zero_padding) {
      group.padding_rows = lesser(round_up(rows.end, groups_.alignment), padding_limit) - rows.end;
    }
  }

  OCTILE_PORTABLE void take_k_blocks(Group& group) {
    const int limit = groups_.extent.k_blocks;
    const Span blocks = packer_.next(offsets_.next_along_k(groups_, group.index, limit * kBlock));
    group.first_k_block = lesser(blocks.begin, limit);
    group.extent.k_blocks = lesser(blocks.end, limit) - group.first_k_block;
    if (groups_.skips_empty_sums && group.extent.k_blocks == 0) group.extent.rows = 0;
  }

  const Groups& groups_;
  int count_;
  int first_ = 0;
  int rows_read_ = 0;  // by this lane
  OffsetReader<Lanes> offsets_;
  BlockPacker<Lanes> packer_;
};

/// Calls `visit(matrix, rows)` with every stretch of rows that no group covers. All lanes call
/// this, and visit together. Each brings a stretch of its own, which is usually empty.
template <class Lanes, class Visit>
OCTILE_PORTABLE void for_each_gap(const Groups& groups, Visit visit) {
  const int limit = groups.extent.rows;
  const bool shares_matrix = groups.grouping != Grouping::kCounts;
  int covered = 0;
  for (GroupReader<Lanes> reader(groups); !reader.done();) {
    const Group group = reader.next();
    const int rows = group.extent.rows;
    if (shares_matrix) {
      const int end = greater(Lanes::running_max(rows > 0 ? group.first_row + rows : 0), covered);
      const int begin = Lanes::from_previous(end, covered);
      covered = Lanes::from_last(end);
      visit(0, Span{begin, rows > 0 ? group.first_row : begin});
    } else {
      const bool exists = group.extent.cols > 0;
      visit(group.index, Span{rows, exists ? limit : rows});
    }
  }
  if (shares_matrix) visit(0, Span{covered, Lanes::index() == 0 ? limit : covered});
}

}  // namespace octile::detail
