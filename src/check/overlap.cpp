#include "check/overlap.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <vector>

#include "core/numeric.h"

namespace octile::detail {
namespace {

int64_t stride_bytes(const TensorView& tensor, int axis) {
  return tensor.shape[axis] > 1 ? std::abs(tensor.strides[axis]) * element_bytes(tensor.dtype) : 0;
}

int64_t modulo(int64_t value, int64_t pitch) { return (value % pitch + pitch) % pitch; }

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
  const int64_t distance = modulo(byte_range(b).begin - byte_range(a).begin, pitch);
  return window_bytes(a, pitch) <= distance && distance + window_bytes(b, pitch) <= pitch;
}

/// The stride of whose period a view touches the least, or 1 if it leaves no gaps.
int64_t sparsest_pitch(const TensorView& tensor) {
  int64_t best = 1;
  double least_share = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t pitch = stride_bytes(tensor, axis);
    if (pitch == 0) continue;
    const double share =
        static_cast<double>(window_bytes(tensor, pitch)) / static_cast<double>(pitch);
    if (share >= least_share) continue;
    least_share = share;
    best = pitch;
  }
  return best;
}

struct PlacedView {
  ByteRange range;
  const TensorView* tensor;
  size_t position;
};

/// The views that a sweep by address has entered. They are filed by where their windows start, so
/// that a search never visits those that are side by side with its view.
class OpenViews {
 public:
  void add(const PlacedView& view) {
    const int64_t pitch = sparsest_pitch(*view.tensor);
    const int64_t window = window_bytes(*view.tensor, pitch);
    Shelf& shelf = shelves_[{pitch, std::bit_ceil(static_cast<uint64_t>(window))}];
    shelf.by_start.emplace(modulo(view.range.begin, pitch), &view);
    shelf.widest = std::max(shelf.widest, window);
    shelf.end = std::max(shelf.end, view.range.end);
  }

  /// No earlier view may begin after `view`.
  const PlacedView* find_overlap(const PlacedView& view) {
    std::erase_if(shelves_, [&](const auto& item) { return item.second.end <= view.range.begin; });
    for (auto& [key, shelf] : shelves_) {
      const int64_t pitch = key.first;
      const int64_t first = modulo(view.range.begin - shelf.widest + 1, pitch);
      const int64_t end =
          first + std::min(shelf.widest - 1 + window_bytes(*view.tensor, pitch), pitch);
      if (const PlacedView* other = shelf.search(view, first, end)) return other;
      // Windows wrap around.
      if (const PlacedView* other = shelf.search(view, 0, end - pitch)) return other;
    }
    return nullptr;
  }

 private:
  /// Views of one pitch and of like width, or a wide one would widen every search.
  struct Shelf {
    std::multimap<int64_t, const PlacedView*> by_start;
    int64_t widest = 0;
    intptr_t end = 0;

    /// Drops the views that it finds the sweep has left.
    const PlacedView* search(const PlacedView& view, int64_t first_start, int64_t end_start) {
      auto item = by_start.lower_bound(first_start);
      while (item != by_start.end() && item->first < end_start) {
        const PlacedView* other = item->second;
        if (may_overlap(*view.tensor, *other->tensor)) return other;
        item = other->range.end <= view.range.begin ? by_start.erase(item) : std::next(item);
      }
      return nullptr;
    }
  };

  std::map<std::pair<int64_t, uint64_t>, Shelf> shelves_;
};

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

std::optional<Conflict> find_conflict(std::span<const Access> accesses) {
  std::vector<PlacedView> views;
  views.reserve(accesses.size());
  for (const Access& access : accesses) {
    views.push_back({byte_range(*access.tensor), access.tensor, views.size()});
  }
  std::ranges::sort(views, {}, [](const PlacedView& view) { return view.range.begin; });

  OpenViews written;
  OpenViews read;
  for (size_t i = 0; i < views.size(); ++i) {
    const PlacedView& view = views[i];
    const bool writes = accesses[view.position].writes;
    const PlacedView* other = written.find_overlap(view);
    if (other == nullptr && writes) other = read.find_overlap(view);
    if (other != nullptr) {
      return writes ? Conflict{view.position, other->position}
                    : Conflict{other->position, view.position};
    }
    // Most views end before the next begins, and so cost no allocation.
    if (i + 1 < views.size() && views[i + 1].range.begin < view.range.end) {
      (writes ? written : read).add(view);
    }
  }
  return std::nullopt;
}

}  // namespace octile::detail
