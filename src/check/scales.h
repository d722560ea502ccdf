// Checks an operand's scales, and reads from their shape what they cover.
#pragma once

#include <string_view>

#include "check/checker.h"
#include "core/quantized.h"

namespace octile::detail {

/// The shapes that scales for `data` can have.
struct ScaleShapes {
  TensorView per_row;
  TensorView per_block;

  explicit ScaleShapes(const TensorView& data);
};

/// An operand's scales, seen with as many dimensions as its data.
struct ScalesView {
  TensorView values;
  int row_shift = 0;
  bool one_per_row = false;  // the shape is [..., rows, 1]

  [[nodiscard]] Scales scales() const;
};

struct OperandNames {
  std::string_view data;
  std::string_view scales;
};

/// Checks an operand's scales against its data, which must have been checked.
ScalesView check_scales(Checker& check, OperandNames names, const Operand& operand);

/// Checks an operand that is to be written, whose scales cannot be broadcast.
QuantizedMatrix check_quantized_output(Checker& check, OperandNames names, const Operand& out,
                                       const TensorView& shape);
/// The same, where only 1x128 blocks will do.
QuantizedMatrix check_per_row_output(Checker& check, OperandNames names, const Operand& out,
                                     const TensorView& shape);

ScaleRule check_scale_rule(const Checker& check, float amax_floor, bool power_of_two);

}  // namespace octile::detail
