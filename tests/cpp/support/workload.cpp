#include "workload.h"

#include <algorithm>
#include <climits>

namespace octile::test {
namespace {

using detail::Grouping;

int next_multiple(int value, int step) { return value + (step - value % step) % step; }

detail::Extent random_extent(Random& random) {
  return {random.magnitude(10) - 1, random.magnitude(9) - 1, random.magnitude(5) - 1};
}

}  // namespace

Workload::Workload(Grouping grouping, Random& random)
    : groups_{.grouping = grouping,
              .count = random.magnitude(6) - 1,
              .extent = random_extent(random),
              .routing_stride = random.between(1, 2),
              .alignment = random.pick({1, 1, 7, 16, 128}),
              .zero_padding = random.one_in(2)},
      has_bad_values_(random.one_in(3)),
      values_(groups_.count * groups_.routing_stride, INT_MAX) {
  groups_.routing = values_.data();
  switch (grouping) {
    case Grouping::kOffsets: route_offsets(random); break;
    case Grouping::kCounts: route_counts(random); break;
    case Grouping::kRuns: route_runs(random); break;
    case Grouping::kKOffsets: route_k_offsets(random); break;
    case Grouping::kList: route_list(random); break;
    case Grouping::kUniform:
      for (int group = 0; group < groups_.count; ++group) {
        add_rows(group, {0, groups_.extent.rows}, groups_.extent.rows);
      }
  }
}

void Workload::route_offsets(Random& random) {
  const int rows = groups_.extent.rows;
  int end = 0;
  for (int group = 0; group < groups_.count; ++group) {
    const int begin = next_multiple(end, groups_.alignment);
    const int wanted = begin + random.between(0, 2 * rows / groups_.count + 1);
    end = std::clamp(store(group, wanted, random), end, rows);
    if (begin < end) add_rows(group, {begin, end}, rows);
  }
}

void Workload::route_counts(Random& random) {
  const int rows = groups_.extent.rows;
  for (int group = 0; group < groups_.count; ++group) {
    add_rows(group, {0, std::clamp(store(group, random.between(0, rows), random), 0, rows)}, rows);
  }
}

void Workload::route_runs(Random& random) {
  const int rows = groups_.count > 0 ? groups_.extent.rows : 0;
  runs_.emplace_back();  // holds the count
  for (int begin = random.between(0, 2); begin < rows;) {
    const int group = random.between(0, groups_.count - 1);
    const int end = std::min(begin + random.magnitude(9), rows);
    const int next_begin = std::min(end + random.magnitude(7) - 1, rows);
    runs_.push_back({begin, end, group});
    add_rows(group, {begin, end}, next_begin);
    begin = next_begin;
  }
  *detail::RowRuns::at(runs_.data()).count = static_cast<int>(runs_.size()) - 1;
  groups_.routing = runs_.data();
}

void Workload::route_k_offsets(Random& random) {
  const auto [rows, cols, k_blocks] = groups_.extent;
  int end = 0;
  int end_block = 0;
  for (int group = 0; group < groups_.count; ++group) {
    const int begin = end;
    const int begin_block = end_block;
    end = std::clamp(store(group, begin + random.magnitude(9) - 1, random), begin, k_blocks * 128);
    end_block = std::min(begin_block + next_multiple(end - begin, 128) / 128, k_blocks);
    regions_.push_back({group, {0, rows}, {0, cols}, {begin_block, end_block}});
  }
}

void Workload::route_list(Random& random) {
  for (int group = 0; group < groups_.count; ++group) {
    const auto [rows, cols, k_blocks] = extents_.emplace_back(random_extent(random));
    regions_.push_back({group, {0, rows}, {0, cols}, {0, k_blocks}});
  }
  groups_.routing = extents_.data();
}

int Workload::store(int group, int value, Random& random) {
  if (has_bad_values_ && random.one_in(4)) {
    value = random.pick({INT_MIN, -7, 0, value / 2, value + 5000, INT_MAX});
  }
  return values_[group * groups_.routing_stride] = value;
}

void Workload::add_rows(int group, Range rows, int padding_limit) {
  const int padded_end = std::min(next_multiple(rows.end, groups_.alignment), padding_limit);
  regions_.push_back({.group = group,
                      .rows = rows,
                      .cols = {0, groups_.extent.cols},
                      .k_blocks = {0, groups_.extent.k_blocks},
                      .padding_rows = groups_.zero_padding ? padded_end - rows.end : 0});
}

}  // namespace octile::test
