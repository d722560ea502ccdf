// Gives the jobs of all groups to the clusters in turn. A job is one tile for each CTA of a
// cluster.
//
// Sorted groups are dealt in passes, one for each height class. Then clusters get much the same
// work, and neighbours, which read the same weights, stay in step.
//
// The host does not know routed groups' sizes, so a few jobs more than it planned for can add a
// round that leaves most clusters idle. The scheduler then gives each of those jobs to two.
#pragma once

#include "core/groups.h"
#include "gemm/core/tile.h"

namespace octile::detail {

/// A CTA's place in the grid.
struct GridPosition {
  int cluster;
  int clusters;
  int rank;
};

/// Yields one CTA's tiles. All lanes call it together; each watches one group of the window.
template <class Lanes, bool kCanHalve = true>
class Scheduler {
 public:
  OCTILE_PORTABLE Scheduler(const Groups& groups, const Tiling& tiling, GridPosition position)
      : groups_(groups),
        reader_(groups),
        tiling_(tiling),
        position_(position),
        is_sorted_(groups.is_sorted),
        job_(position.cluster - position.clusters) {}

  /// For a caller that has it from a FirstRound.
  OCTILE_PORTABLE void skip_first(bool is_last) {
    job_ += position_.clusters;
    if (is_last) reader_.skip_all();
  }

  /// Moves on to the next tile. Returns false when there is none.
  OCTILE_PORTABLE bool advance() {
    job_ += position_.clusters;
    if (may_halve() && job_ >= position_.clusters) share_short_round();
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
    Tile tile = tiling_.tile_of(group_, {job_ - group_jobs_.begin, job_, position_.clusters, half_},
                                position_.rank);
    const int jobs_to_come = window_end_ - (job_ + position_.clusters - position_.cluster);
    const int turns_to_come =
        may_halve() && is_short(jobs_to_come) ? 2 * jobs_to_come : jobs_to_come;
    const bool has_seen_all = reader_.done() && classes_left_ == 0;
    tile.is_last = half_ >= 0 || (has_seen_all && turns_to_come <= position_.cluster);
    return tile;
  }

 private:
  [[nodiscard]] OCTILE_PORTABLE bool may_halve() const {
    return kCanHalve && groups_.halves_last_round;
  }
  [[nodiscard]] OCTILE_PORTABLE bool is_short(int round_jobs) const {
    return round_jobs > 0 && 2 * round_jobs <= position_.clusters;
  }

  /// The jobs are counted only once the first is under way.
  OCTILE_PORTABLE void share_short_round() {
    const int round_begin = job_ - position_.cluster;
    if (round_begin == position_.clusters && half_ < 0) {
      for (GroupReader<Lanes> reader(groups_); !reader.done();)
        all_jobs_ += Lanes::sum(tiling_.jobs(reader.next().extent));
    }
    if (half_ >= 0 || !is_short(all_jobs_ - round_begin)) return;
    job_ = round_begin + position_.cluster / 2;
    half_ = position_.cluster % 2;
  }

  OCTILE_PORTABLE bool start_next_pass() {
    if (classes_left_ == 0) return false;
    class_ = classes_left_ & -classes_left_;
    classes_left_ -= class_;
    reader_.restart();
    return true;
  }

  /// Also notes the height classes that later passes will take.
  OCTILE_PORTABLE int jobs_in_this_pass(const Extent& extent) {
    const int jobs = tiling_.jobs(extent);
    if (!is_sorted_) return jobs;
    const unsigned bit = jobs > 0 ? 1U << tiling_.height_class(extent) : 0;
    classes_left_ |= Lanes::union_of(bit > class_ ? bit : 0);
    return bit == class_ ? jobs : 0;
  }

  const Groups& groups_;
  GroupReader<Lanes> reader_;
  Tiling tiling_;
  GridPosition position_;
  bool is_sorted_;
  // This pass's height class and those still to come, with a bit for each.
  unsigned class_ = 1;
  unsigned classes_left_ = 0;
  int job_;
  int half_ = -1;
  int all_jobs_ = 0;
  int window_end_ = 0;
  Group group_;
  Span group_jobs_{0, 0};
};

}  // namespace octile::detail
