#include "check/views.h"

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

#include "check/checker.h"

namespace octile::detail {

int64_t stride_or_zero(const TensorView& tensor, int axis) {
  const bool exists = axis < 0 ? -axis <= tensor.rank : axis < tensor.rank;
  return exists && tensor.size(axis) > 1 ? tensor.stride(axis) : 0;
}

Matrix as_matrix(const TensorView& tensor) {
  if (is_empty(tensor)) return {.dtype = tensor.dtype};
  return {tensor.data, stride_or_zero(tensor, -3), stride_or_zero(tensor, -2),
          tensor.rank > 0 && tensor.size(-1) > 1 ? tensor.stride(-1) : 1, tensor.dtype};
}

bool are_same_elements(const TensorView& a, const TensorView& b) {
  for (int axis = 0; axis < a.rank; ++axis) {
    if (stride_or_zero(a, axis) != stride_or_zero(b, axis)) return false;
  }
  return a.data == b.data && a.dtype == b.dtype;
}

void take_routing(Groups& groups, Grouping grouping, const TensorView& values) {
  groups.grouping = grouping;
  groups.routing = values.data;
  groups.routing_stride = values.stride(0);
}

LeadingAxes::LeadingAxes(const Tensors& tensors, bool keep_rows) {
  for (int t = 0; t < kTensors; ++t) {
    if (tensors[t] != nullptr && !is_empty(*tensors[t])) data_[t] = tensors[t]->data;
  }
  const TensorView& first = *tensors[0];
  const int count = std::max(first.rank - 1, 0);
  for (int i = 0; i < count; ++i) {
    axes_[i].size = first.size(-2 - i);
    for (int t = 0; t < kTensors; ++t) {
      axes_[i].strides[t] = data_[t] != nullptr ? stride_or_zero(*tensors[t], -2 - i) : 0;
    }
  }
  if (count <= 1) return;

  const std::span<Axis> free = std::span(axes_).first(count).subspan(keep_rows ? 1 : 0);
  const auto continues = [](const Axis& inner, const Axis& outer) {
    return inner.size > 1 && outer.size > 1 &&
           std::ranges::equal(inner.strides, outer.strides,
                              [&](int64_t a, int64_t b) { return a * inner.size == b; });
  };
  for (Axis& inner : free) {
    for (auto outer = free.begin(); outer != free.end();) {
      if (&*outer == &inner || !continues(inner, *outer)) {
        ++outer;
        continue;
      }
      inner.size *= std::exchange(*outer, Axis{}).size;
      outer = free.begin();
    }
  }
  // The longest axis fills tiles best.
  std::ranges::sort(free, std::greater{}, &Axis::size);
}

int64_t LeadingAxes::launches() const {
  int64_t launches = 1;
  for (const Axis& axis : std::span(axes_).subspan(2)) launches *= axis.size;
  return launches;
}

void LeadingAxes::select(int64_t launch, const Matrices& matrices) const {
  for (int t = 0; t < kTensors && matrices[t] != nullptr; ++t) {
    int64_t offset = 0;
    int64_t rest = launch;
    for (int i = 2; rest > 0; rest /= axes_[i++].size) {
      offset += rest % axes_[i].size * axes_[i].strides[t];
    }
    Matrix& matrix = *matrices[t];
    matrix.data = static_cast<uint8_t*>(data_[t]) + offset * element_bytes(matrix.dtype);
    matrix.row_stride = axes_[0].strides[t];
    matrix.group_stride = axes_[1].strides[t];
  }
}

}  // namespace octile::detail
