// Quantizes a 1x128 block of which 16 neighbouring lanes hold a Vec8 each.
#pragma once

#include "core/quantized.h"
#include "sm90/vec8.cuh"

namespace octile::detail {

inline constexpr int kLanesPerBlock = kBlock / kVecSize;

/// Divides the block by its scale, and returns that. All lanes call this.
OCTILE_DEVICE float divide_by_scale(const ScaleRule& rule, Vec8& values) {
  uint32_t amax = 0;
#pragma unroll
  for (const float value : values) amax = greater(amax, magnitude_bits(value));
#pragma unroll
  for (int step = 1; step < kLanesPerBlock; step *= 2) {
    amax = greater(amax, __shfl_xor_sync(kAllLanes, amax, step));
  }
  const float scale = rule.scale_for(amax);
  const float inverse = 1.0F / scale;
#pragma unroll
  for (float& value : values) value *= inverse;
  return scale;
}

}  // namespace octile::detail
