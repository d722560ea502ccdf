// Random routing of every kind, bad values included, with the work that it must lead to.
#pragma once

#include <vector>

#include "core/groups.h"
#include "oracle.h"
#include "random.h"

namespace octile::test {

/// A piece of one group's output, and the blocks of K that are summed into it.
struct Region {
  int group;
  Range rows;
  Range cols;
  Range k_blocks;
  int padding_rows = 0;
};

class Workload {
 public:
  Workload(detail::Grouping grouping, Random& random);
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;

  [[nodiscard]] const detail::Groups& groups() const { return groups_; }
  /// Worked out from the documented meaning of the routing, not by the library's readers.
  [[nodiscard]] const std::vector<Region>& regions() const { return regions_; }

 private:
  void route_offsets(Random& random);
  void route_counts(Random& random);
  void route_runs(Random& random);
  void route_k_offsets(Random& random);
  void route_list(Random& random);

  /// Stores a group's routing value, or now and then a bad one. Returns what it stored.
  int store(int group, int value, Random& random);
  void add_rows(int group, Range rows, int padding_limit);

  detail::Groups groups_;
  std::vector<Region> regions_;
  bool has_bad_values_;
  std::vector<int> values_;
  std::vector<detail::RowRun> runs_;
  std::vector<detail::Extent> extents_;
};

}  // namespace octile::test
