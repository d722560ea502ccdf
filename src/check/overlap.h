// Whether views share memory. Interleavings too tangled to decide quickly count as overlapping.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "octile/tensor.h"

namespace octile::detail {

/// From a view's lowest byte to just past its highest. Empty for an empty view.
struct ByteRange {
  intptr_t begin = 0;
  intptr_t end = 0;
};

ByteRange byte_range(const TensorView& tensor);
bool may_overlap(const TensorView& a, const TensorView& b);
bool may_overlap_itself(const TensorView& tensor);

struct Access {
  const TensorView* tensor;
  bool writes;
};

/// Positions in a list of accesses.
struct Conflict {
  size_t writer;
  size_t other;
};

/// Two accesses that may overlap, of which one writes. Slices of one matrix take O(n log n).
std::optional<Conflict> find_conflict(std::span<const Access> accesses);

}  // namespace octile::detail
