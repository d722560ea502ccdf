// Whether views share memory. Interleavings too tangled to decide quickly count as overlapping.
#pragma once

#include <cstdint>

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

}  // namespace octile::detail
