#include "octile/tensor.h"

#include <algorithm>

#include "check/checker.h"

namespace octile {

TensorView view(const void* data, DType dtype, Device device, std::initializer_list<int64_t> shape,
                std::initializer_list<int64_t> strides) {
  const detail::Checker check("view");
  if (shape.size() > kMaxRank) {
    check.fail("shape has ", shape.size(), " dimensions; at most ", kMaxRank, " are supported");
  }
  if (strides.size() != 0 && strides.size() != shape.size()) {
    check.fail("there are ", strides.size(), " strides for ", shape.size(), " dimensions");
  }
  TensorView tensor{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  std::ranges::copy(strides, tensor.strides.begin());
  if (strides.size() == 0) {
    uint64_t stride = 1;  // may wrap; the shape is then refused when it is used
    for (int axis = tensor.rank - 1; axis >= 0; --axis) {
      tensor.strides[axis] = static_cast<int64_t>(stride);
      stride *= tensor.shape[axis];
    }
  }
  return tensor;
}

}  // namespace octile
