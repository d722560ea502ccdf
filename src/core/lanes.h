// Schedulers read a window of groups at a time, one per lane. On the GPU the lanes are a warp
// (sm90/warp.cuh). On the CPU there is just one, and the same code becomes a serial loop.
#pragma once

namespace octile::detail {

struct SingleLane {
  static constexpr int kCount = 1;

  static int index() { return 0; }
  static int sum(int value) { return value; }
  static unsigned union_of(unsigned bits) { return bits; }
  /// The sum, or the maximum, over this lane and those before it.
  static int running_sum(int value) { return value; }
  static int running_max(int value) { return value; }
  /// The value of the lane before this one. The first lane gets `first`.
  static int from_previous(int /*value*/, int first) { return first; }
  static int from_last(int value) { return value; }
  /// The value of the only lane that is chosen.
  static int from_one(int value, bool /*is_chosen*/) { return value; }
};

}  // namespace octile::detail
