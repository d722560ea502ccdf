#include "host/checker.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/numeric.h"
#include "host/overlap.h"

namespace octile::detail {
namespace {

struct OneOf {
  DTypes dtypes;
};

std::ostream& operator<<(std::ostream& stream, OneOf choice) {
  size_t left = choice.dtypes.size();
  for (const DType dtype : choice.dtypes) {
    --left;
    detail::operator<<(stream, dtype) << (left > 1 ? ", " : left == 1 ? " or " : "");
  }
  return stream;
}

std::span<const int64_t> sizes(const TensorView& tensor) {
  return std::span(tensor.shape).first(tensor.rank);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, ShapeOf shape) {
  stream << '[';
  for (int axis = 0; axis < shape.tensor.rank; ++axis) {
    stream << (axis > 0 ? ", " : "") << shape.tensor.shape[axis];
  }
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3: return stream << "float8_e4m3fn";
    case DType::kFloat8E8M0: return stream << "float8_e8m0fnu";
    case DType::kBFloat16: return stream << "bfloat16";
    case DType::kFloat16: return stream << "float16";
    case DType::kFloat32: return stream << "float32";
    case DType::kInt32: return stream << "int32";
    case DType::kFloat8E5M2: return stream << "float8_e5m2";
    case DType::kFloat64: return stream << "float64";
    case DType::kInt8: return stream << "int8";
    case DType::kUInt8: return stream << "uint8";
    case DType::kInt64: return stream << "int64";
  }
  return stream << "an unknown type";
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index : stream << "cpu";
}

bool is_empty(const TensorView& tensor) {
  return std::ranges::any_of(sizes(tensor), [](int64_t size) { return size == 0; });
}

bool has_one_element(const TensorView& tensor) {
  return std::ranges::all_of(sizes(tensor), [](int64_t size) { return size == 1; });
}

bool same_shape(const TensorView& a, const TensorView& b) {
  return std::ranges::equal(sizes(a), sizes(b));
}

void Checker::tensor(std::string_view name, const TensorView& tensor, DTypes dtypes) {
  if (tensor.rank == kUnallocated.rank) throw ReachedUnallocated("a result has no memory");
  if (tensor.rank < 0 || tensor.rank > kMaxRank) {
    fail(name, " has ", tensor.rank, " dimensions; at most ", kMaxRank, " are supported");
  }
  if (std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    fail(name, " has dtype ", tensor.dtype, "; it must be ", OneOf{dtypes});
  }
  if (first_name_.empty()) {
    first_name_ = name;
    device_ = tensor.device;
  } else if (tensor.device != device_) {
    fail(name, " is on ", tensor.device, " but ", first_name_, " is on ", device_,
         "; move them to one device");
  }

  extents(name, tensor);
  if (is_empty(tensor)) return;
  double reach = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    reach += static_cast<double>(tensor.shape[axis] - 1) *
             std::abs(static_cast<double>(tensor.strides[axis]));
  }
  if (reach > 0x1p48) fail(name, " has strides that reach past any memory");
  if (tensor.data == nullptr) fail(name, " has shape ", ShapeOf{tensor}, " but no data");
  if (reinterpret_cast<uintptr_t>(tensor.data) % element_bytes(tensor.dtype) != 0) {
    fail(name, " is at ", tensor.data, ", which is not aligned for ", tensor.dtype);
  }
}

void Checker::extents(std::string_view name, const TensorView& tensor) const {
  double rows = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const auto size = static_cast<double>(tensor.shape[axis]);
    if (axis < tensor.rank - 1) rows *= size;
    if (size < 0 || size > kMaxExtent || rows > kMaxExtent) {
      fail(name, " has shape ", ShapeOf{tensor},
           "; its rows and its columns must each number 0 to ", kMaxExtent);
    }
  }
}

void Checker::rank(std::string_view name, const TensorView& tensor, int least, int most,
                   std::string_view layout) const {
  if (tensor.rank < least || tensor.rank > most) {
    fail(name, " has shape ", ShapeOf{tensor}, "; it must be ", layout);
  }
}

void Checker::shape(std::string_view name, const TensorView& tensor,
                    const TensorView& expected) const {
  if (!same_shape(tensor, expected)) {
    fail(name, " has shape ", ShapeOf{tensor}, "; it must be ", ShapeOf{expected});
  }
}

void Checker::routing(std::string_view name, const TensorView& tensor, int64_t size,
                      std::string_view meaning) {
  this->tensor(name, tensor, {DType::kInt32});
  if (tensor.rank != 1 || tensor.size(0) != size) {
    fail(name, " has shape ", ShapeOf{tensor}, "; it must be [", size, "], ", meaning);
  }
}

int Checker::group_count(std::string_view name, int64_t groups) const {
  if (groups > kMaxGroups) {
    fail(name, " has ", groups, " groups; at most ", kMaxGroups, " are supported");
  }
  return static_cast<int>(groups);
}

void Checker::writable(std::string_view name, const TensorView& output) const {
  if (may_overlap_itself(output)) {
    fail(name, " overlaps itself (is it expanded?); give each element its own memory");
  }
}

void Checker::apart(std::string_view name, const TensorView& output, std::string_view other_name,
                    const TensorView& other) const {
  if (may_overlap(output, other)) fail(name, " overlaps ", other_name, "; give it its own memory");
}

void Checker::all_apart(std::initializer_list<Named> outputs,
                        std::initializer_list<Named> inputs) const {
  const auto check_pair = [&](const Named& output, const Named& other) {
    if (output.tensor != nullptr && other.tensor != nullptr)
      apart(output.name, *output.tensor, other.name, *other.tensor);
  };
  for (const Named* output = outputs.begin(); output != outputs.end(); ++output) {
    for (const Named& input : inputs) check_pair(*output, input);
    for (const Named& earlier : std::span(outputs.begin(), output)) check_pair(*output, earlier);
  }
}

}  // namespace octile::detail
