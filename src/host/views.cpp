#include "host/views.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <utility>

namespace octile::detail {
namespace {

int64_t stride_or_zero(const TensorView& tensor, int axis) {
  const bool exists = axis < 0 ? -axis <= tensor.rank : axis < tensor.rank;
  return exists && tensor.size(axis) > 1 ? tensor.stride(axis) : 0;
}

}  // namespace

Matrix as_matrix(const TensorView& tensor) {
  if (is_empty(tensor)) return {.dtype = tensor.dtype};
  return {tensor.data, stride_or_zero(tensor, -3), stride_or_zero(tensor, -2),
          tensor.rank > 0 && tensor.size(-1) > 1 ? tensor.stride(-1) : 1, tensor.dtype};
}

void take_routing(Groups& groups, Grouping grouping, const TensorView& values) {
  groups.grouping = grouping;
  groups.routing = values.data;
  groups.routing_stride = values.stride(0);
}

ScaleShapes::ScaleShapes(const TensorView& data) : per_row(data) {
  per_row.shape[data.rank - 1] = ceil_div(data.size(-1), kBlock);
  per_block = per_row;
  if (data.rank > 1) per_block.shape[data.rank - 2] = ceil_div(data.size(-2), kBlock);
}

Scales ScalesView::scales() const {
  if (values.data == nullptr || is_empty(values)) return {};
  Matrix matrix = as_matrix(values);
  matrix.col_stride = stride_or_zero(values, -1);
  return {matrix, row_shift};
}

ScalesView check_scales(Checker& check, OperandNames names, const Operand& operand) {
  if (!operand.scales) return {};
  const auto [name, scales_name] = names;
  const TensorView& data = operand.data;
  const TensorView& scales = *operand.scales;
  if (scales.dtype == DType::kInt32) {
    check.fail(scales_name, " has dtype int32; packed scales are not supported, so unpack them to ",
               "float32 or float8_e8m0fnu");
  }
  check.tensor(scales_name, scales, {DType::kFloat32, DType::kFloat8E8M0});
  if (has_one_element(scales)) return {{scales.data, scales.dtype, scales.device}};

  const auto [per_row, per_block] = ScaleShapes(data);
  const auto broadcasts_to = [&](const TensorView& full) {
    for (int axis = 0; axis < full.rank; ++axis) {
      if (scales.shape[axis] != 1 && scales.shape[axis] != full.shape[axis]) return false;
    }
    return scales.rank == full.rank;
  };
  if (broadcasts_to(per_row)) {
    return {scales, 0, data.rank > 1 && scales.size(-2) > 1 && scales.size(-1) == 1};
  }
  if (broadcasts_to(per_block)) return {scales, kBlockShift};
  check.fail(scales_name, " has shape ", ShapeOf{scales}, " but ", name, " has shape ",
             ShapeOf{data}, "; the scales must be ", ShapeOf{per_row}, " (1x128), ",
             ShapeOf{per_block}, " (128x128), one of these with a size of 1, or a scalar");
}

QuantizedMatrix check_quantized_output(Checker& check, OperandNames names, const Operand& out,
                                       const TensorView& shape) {
  check.tensor(names.data, out.data, {DType::kFloat8E4M3});
  check.shape(names.data, out.data, shape);
  if (!out.scales) check.fail(names.data, " has no scales; give it a tensor for them");
  const TensorView& scales = *out.scales;
  check.tensor(names.scales, scales, {DType::kFloat32});

  const auto [per_row, per_block] = ScaleShapes(shape);
  if (!same_shape(scales, per_row) && !same_shape(scales, per_block)) {
    check.fail(names.scales, " has shape ", ShapeOf{scales}, "; it must be ", ShapeOf{per_row},
               " (1x128) or ", ShapeOf{per_block}, " (128x128)");
  }
  check.writable(names.data, out.data);
  check.writable(names.scales, scales);
  check.apart(names.scales, scales, names.data, out.data);
  return {as_matrix(out.data), {as_matrix(scales), same_shape(scales, per_row) ? 0 : kBlockShift}};
}

QuantizedMatrix check_per_row_output(Checker& check, OperandNames names, const Operand& out,
                                     const TensorView& shape) {
  if (out.scales) {
    check.tensor(names.scales, *out.scales, {DType::kFloat32});
    check.shape(names.scales, *out.scales, ScaleShapes(shape).per_row);
  }
  return check_quantized_output(check, names, out, shape);
}

ScaleRule check_scale_rule(const Checker& check, float amax_floor, bool power_of_two) {
  if (!(amax_floor >= 0) || std::isinf(amax_floor)) {
    check.fail("amax_floor is ", amax_floor, "; it must be finite and not negative");
  }
  return {amax_floor, power_of_two};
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
