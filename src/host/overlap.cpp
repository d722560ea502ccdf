#include "host/overlap.h"

#include <cstdlib>

#include "core/numeric.h"

namespace octile::detail {
namespace {

int64_t stride_bytes(const TensorView& tensor, int axis) {
  return tensor.shape[axis] > 1 ? std::abs(tensor.strides[axis]) * element_bytes(tensor.dtype) : 0;
}

/// The bytes that a view touches in each period of `pitch` bytes, counted from its first.
int64_t window_bytes(const TensorView& tensor, int64_t pitch) {
  int64_t bytes = element_bytes(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    bytes += (tensor.shape[axis] - 1) * (stride_bytes(tensor, axis) % pitch);
  }
  return bytes;
}

/// Whether the views are like different columns of one matrix with rows of `pitch` bytes.
bool side_by_side(const TensorView& a, const TensorView& b, int64_t pitch) {
  if (pitch == 0) return false;
  const int64_t distance = ((byte_range(b).begin - byte_range(a).begin) % pitch + pitch) % pitch;
  return window_bytes(a, pitch) <= distance && distance + window_bytes(b, pitch) <= pitch;
}

}  // namespace

ByteRange byte_range(const TensorView& tensor) {
  const auto address = reinterpret_cast<intptr_t>(tensor.data);
  ByteRange range{address, address + element_bytes(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return {};
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * stride_bytes(tensor, axis);
    tensor.strides[axis] < 0 ? range.begin -= reach : range.end += reach;
  }
  return range;
}

bool may_overlap(const TensorView& a, const TensorView& b) {
  const ByteRange first = byte_range(a);
  const ByteRange second = byte_range(b);
  if (first.end <= second.begin || second.end <= first.begin) return false;
  for (const TensorView* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->rank; ++axis) {
      if (side_by_side(a, b, stride_bytes(*tensor, axis))) return false;
    }
  }
  return true;
}

bool may_overlap_itself(const TensorView& tensor) {
  const ByteRange range = byte_range(tensor);
  if (range.begin == range.end) return false;
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    int64_t inner_reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && stride_bytes(tensor, other) <= stride_bytes(tensor, axis)) {
        inner_reach += (tensor.shape[other] - 1) * stride_bytes(tensor, other);
      }
    }
    if (stride_bytes(tensor, axis) <= inner_reach) return true;
  }
  return false;
}

}  // namespace octile::detail
