// What both operations do with a gradient: quantize it, and add up its columns.
#pragma once

#include "check/scales.h"
#include "octile/gradients.h"
#include "quantize/quantization.h"

namespace octile::detail {

/// The quantizer sums each block of rows into scratch memory, and a second step each group's
/// blocks.
struct Gradient {
  Quantization quantization;
  Matrix column_sums;  // a row for each group, or no address

  [[nodiscard]] size_t scratch_bytes() const;
  void take_scratch(const Checker& check, std::span<std::byte> scratch);
};

/// A quantization of the checked matrix `x`, with no outputs yet.
Quantization check_layout(Checker& check, const TensorView& x, const GradientOptions& options);

QuantizedMatrix check_transposed(Checker& check, OperandNames names, const Operand& out,
                                 const Quantization& job);

/// For a gradient of `x`'s shape. The caller checks that `out` is apart from the inputs.
Gradient check_gradient(Checker& check, const TensorView& x, const QuantizedGradient& out,
                        const GradientOptions& options);

inline constexpr OperandNames kDirect{"out's direct", "out's direct's scales"};
inline constexpr OperandNames kTransposed{"out's transposed", "out's transposed's scales"};
inline constexpr std::string_view kColumnSums = "out's column_sums";

inline Named data_of(OperandNames names, const std::optional<Operand>& operand) {
  return {names.data, operand ? &operand->data : nullptr};
}
inline Named scales_of(OperandNames names, const std::optional<Operand>& operand) {
  return {names.scales, operand ? address_of(operand->scales) : nullptr};
}

/// The second step, if the sums are wanted.
void finish_column_sums(const Gradient& job, Device device, const LaunchOptions& options);

}  // namespace octile::detail
