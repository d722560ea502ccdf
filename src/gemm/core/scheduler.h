// Deals the jobs of all groups out to the clusters, like cards.
//
// Sorted groups are dealt in passes, one for each grade. Then clusters get much the same work, and
// neighbours, which read the same weights, stay in step.
#pragma once

#include "core/groups.h"
#include "gemm/core/tile.h"

namespace octile::detail {

/// A CTA's place in the grid.
struct Seat {
  int cluster;
  int clusters;
  int rank;
};

/// A CTA's first tile when all `count` groups have one extent, found without reading them in turn.
OCTILE_PORTABLE Tile first_tile(int count, const Extent& extent, const Tiling& tiling, Seat seat) {
  const int jobs = tiling.jobs(extent);
  if (seat.cluster >= int64_t{count} * jobs) return {};
  const int group = seat.cluster < jobs ? 0 : seat.cluster / jobs;
  Tile tile = tiling.tile_of({.index = group, .extent = extent},
                             {seat.cluster - group * jobs, seat.cluster, seat.clusters}, seat.rank);
  tile.is_last = seat.cluster + seat.clusters >= int64_t{count} * jobs;
  return tile;
}

/// Yields one CTA's tiles. All lanes call it together; each watches one group of the window.
template <class Lanes>
class Scheduler {
 public:
  OCTILE_PORTABLE Scheduler(const Groups& groups, const Tiling& tiling, Seat seat)
      : reader_(groups),
        tiling_(tiling),
        seat_(seat),
        is_sorted_(groups.is_sorted),
        job_(seat.cluster - seat.clusters) {}

  /// For a caller that has it from `first_tile`.
  OCTILE_PORTABLE void skip_first() { job_ += seat_.clusters; }

  /// Moves on to the next tile. Returns false when there is none.
  OCTILE_PORTABLE bool advance() {
    job_ += seat_.clusters;
    while (job_ >= window_end_) {
      if (reader_.done() && !start_next_pass()) return false;
      group_ = reader_.next();
      const int jobs = jobs_in_this_pass(group_.extent);
      const int window_begin = window_end_;
      window_end_ += Lanes::sum(jobs);
      if (job_ >= window_end_) continue;  // which spares the slower running sum
      group_jobs_.end = window_begin + Lanes::running_sum(jobs);
      group_jobs_.begin = group_jobs_.end - jobs;
    }
    return true;
  }

  /// Once there are no more tiles: whether every row of the output belonged to a group.
  [[nodiscard]] OCTILE_PORTABLE bool covered_all_rows() const { return reader_.covers_all_rows(); }

  /// True on exactly one lane: the one that may call `tile`.
  [[nodiscard]] OCTILE_PORTABLE bool holds_tile() const {
    return group_jobs_.begin <= job_ && job_ < group_jobs_.end;
  }

  [[nodiscard]] OCTILE_PORTABLE Tile tile() const {
    Tile tile =
        tiling_.tile_of(group_, {job_ - group_jobs_.begin, job_, seat_.clusters}, seat_.rank);
    tile.is_last = reader_.done() && grades_left_ == 0 && job_ + seat_.clusters >= window_end_;
    return tile;
  }

 private:
  OCTILE_PORTABLE bool start_next_pass() {
    if (grades_left_ == 0) return false;
    grade_ = grades_left_ & -grades_left_;
    grades_left_ -= grade_;
    reader_.restart();
    return true;
  }

  /// Also notes the grades that later passes will take.
  OCTILE_PORTABLE int jobs_in_this_pass(const Extent& extent) {
    const int jobs = tiling_.jobs(extent);
    if (!is_sorted_) return jobs;
    const unsigned grade = jobs > 0 ? 1U << tiling_.grade(extent) : 0;
    grades_left_ |= Lanes::union_of(grade > grade_ ? grade : 0);
    return grade == grade_ ? jobs : 0;
  }

  GroupReader<Lanes> reader_;
  Tiling tiling_;
  Seat seat_;
  bool is_sorted_;
  // With a bit for each grade.
  unsigned grade_ = 1;
  unsigned grades_left_ = 0;
  int job_;
  int window_end_ = 0;
  Group group_;
  Span group_jobs_{0, 0};
};

}  // namespace octile::detail
