// The gated epilogue: g * sigmoid(alpha * g + cubic * g^3) * (u + beta). SwiGLU has no cubic term,
// and with one it is GELU's tanh form exactly, since (1 + tanh z) / 2 = sigmoid(2 z).
//
// The weights have two halves of N rows. Output column c is made from gate row c and up row N + c.
#pragma once

#include <cmath>

#include "gemm/epilogue/activation.h"

namespace octile::detail {

struct Gated {
  static constexpr const char* kName = "gated";
  static constexpr int kParts = 2;
  static constexpr float kGeluSlope = 1.59576912F;  // 2 * sqrt(2 / pi)
  static constexpr Activation kActivations[] = {
      {.name = "silu", .takes_alpha = true, .takes_beta = true},
      {.name = "gelu_tanh",
       .takes_beta = true,
       .alpha = kGeluSlope,
       .cubic = 0.044715F * kGeluSlope},
  };

  template <class Math, int kCount>
  OCTILE_PORTABLE static void apply(const ActivationParams& params, float* sums) {
    float* gates = sums;
    float* ups = sums + kCount;
    if (params.limit <= kFloatMax) {
      OCTILE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        // Both limits let NaN through.
        gates[i] = lesser(gates[i], params.limit);
        ups[i] = clamp(ups[i], -params.limit, params.limit);
      }
    }
    constexpr float kLog2E = 1.44269504F;
    float exponents[kCount];
    OCTILE_UNROLL
    for (int i = 0; i < kCount; ++i) exponents[i] = -params.alpha * kLog2E * gates[i];
    if (params.cubic != 0.0F) {
      OCTILE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        exponents[i] = fmaf(-params.cubic * kLog2E * gates[i], gates[i] * gates[i], exponents[i]);
      }
    }
    OCTILE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float sigmoid = Math::reciprocal(1.0F + Math::exp2(exponents[i]));
      gates[i] = gates[i] * sigmoid * (ups[i] + params.beta);
    }
  }
};

}  // namespace octile::detail
