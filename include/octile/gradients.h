// The steps between the products of a backward pass, each from one read of its inputs.
//
// Results are e4m3 with FP32 1x128 scales, and those that are left out are not computed. All sums
// are in FP32, and in a fixed order.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "octile/gemm.h"

namespace octile {

struct GradientOptions : LaunchOptions {
  /// As in `quantize_with_transpose`.
  float amax_floor = 0.0F;
  bool power_of_two = false;
  std::optional<TensorView> offsets;
  bool zero_unused = false;
  /// Memory on the tensors' device, aligned for floats. Only column sums need any.
  std::span<std::byte> scratch;
};

/// A gradient `[R, N]` as a layer's backward pass takes it.
struct QuantizedGradient {
  /// As `quantize_with_transpose` writes them.
  std::optional<Operand> direct;
  std::optional<Operand> transposed;
  /// Of the unquantized values, as BF16, FP16 or FP32: `[N]`, or `[G, N]` with offsets.
  std::optional<TensorView> column_sums;
};

/// `grad` is BF16, FP16 or FP32, in any strides.
void quantize_gradient(const TensorView& grad, const QuantizedGradient& out,
                       const GradientOptions& options = {});
size_t quantize_gradient_scratch_bytes(const TensorView& grad, const QuantizedGradient& out,
                                       const GradientOptions& options = {});

struct GateInputs {
  /// The gradient of `activation(x) * row_weights`: BF16 or FP32 `[R, N]`, in any strides. N is a
  /// multiple of 128.
  TensorView grad;
  /// As `gate_quantize` takes them. `x` has `grad`'s type.
  TensorView x;
  Gate gate;
  /// FP32 `[R]`, by default ones.
  std::optional<TensorView> row_weights;
};

struct GateGradients {
  QuantizedGradient x_grad;
  /// The weighted activation's transpose, laid out like `x_grad.transposed`.
  std::optional<Operand> activation;
  /// FP32 `[R, N / 128]`: the dot product of `grad` and the activation in each block of a row.
  std::optional<TensorView> dots;
};

/// The backward pass through an activation. `x`'s gradient and the weighted activation are rounded
/// to `x`'s type before they are quantized or summed.
void gate_backward(const GateInputs& in, const GateGradients& out,
                   const GradientOptions& options = {});
size_t gate_backward_scratch_bytes(const GateInputs& in, const GateGradients& out,
                                   const GradientOptions& options = {});

}  // namespace octile
