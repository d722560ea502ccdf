// The steps between a layer's products, each fused with the quantization that follows it.
//
// `x` is BF16, FP16 or FP32, with 1 to 3 dimensions in any strides. `out` is e4m3 with FP32 1x128
// scales. The step's result stays in FP32 until it is quantized.
#pragma once

#include "octile/gemm.h"

namespace octile {

struct FusedOptions : LaunchOptions {
  /// As in `quantize`.
  float amax_floor = 0.0F;
  bool power_of_two = false;
};

/// Quantizes `x / sqrt(mean(x^2) + eps) * weight`, with the mean taken along each row. `weight` is
/// `[K]`, of `x`'s type.
void rms_norm_quantize(const TensorView& x, const TensorView& weight, float eps, const Operand& out,
                       const FusedOptions& options = {});

/// Writes `x + residual` to `sum`, and does the same with those rounded values. All three have one
/// shape and type. `sum` may be `residual` or `x` itself.
void add_rms_norm_quantize(const TensorView& x, const TensorView& residual,
                           const TensorView& weight, float eps, const Operand& out,
                           const TensorView& sum, const FusedOptions& options = {});

/// Quantizes the activation of `x` `[..., 2N]`, whose rows hold N gates and then N ups, into
/// `[..., N]`. For an activation without a gate, `x` is `[..., N]`.
void gate_quantize(const TensorView& x, const Gate& gate, const Operand& out,
                   const FusedOptions& options = {});

}  // namespace octile
