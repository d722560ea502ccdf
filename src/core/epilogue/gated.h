// The gated epilogue: g * sigmoid(alpha * g + cubic * g^3) * (u + beta). SwiGLU has no cubic term,
// and with one it is GELU's tanh form exactly, since (1 + tanh z) / 2 = sigmoid(2 z).
//
// The weights have two halves of N rows. Output column c is made from gate row c and up row N + c.
#pragma once

#include <cmath>

#include "core/epilogue/activation.h"

namespace octile::detail {

struct Gated {
  static constexpr const char* kName = "gated";
  static constexpr int kParts = 2;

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
    const float linear = -params.alpha * kLog2E;
    const float cubic = -params.cubic * kLog2E;
    const auto activate = [&](auto exponent_of) {
      OCTILE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const float sigmoid = Math::reciprocal(1.0F + Math::exp2(exponent_of(gates[i])));
        gates[i] = gates[i] * sigmoid * (ups[i] + params.beta);
      }
    };
    if (cubic == 0.0F) return activate([&](float gate) { return linear * gate; });
    activate([&](float gate) { return fmaf(cubic * gate, gate, linear) * gate; });
  }
};

}  // namespace octile::detail
