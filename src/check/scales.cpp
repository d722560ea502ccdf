#include "check/scales.h"

#include <cmath>

#include "check/views.h"

namespace octile::detail {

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

}  // namespace octile::detail
