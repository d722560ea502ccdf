// The epilogue of experts without a gate: max(g, 0)^2.
#pragma once

#include "core/epilogue/activation.h"

namespace octile::detail {

struct SquaredRelu {
  static constexpr const char* kName = "relu2";
  static constexpr int kParts = 1;

  template <class Math, int kCount>
  OCTILE_PORTABLE static void apply(const ActivationParams& params, float* sums) {
    OCTILE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float positive = clamp(sums[i], 0.0F, params.limit);  // which lets NaN through
      sums[i] = positive * positive;
    }
  }
};

}  // namespace octile::detail
