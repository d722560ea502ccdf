// Quantizes a 1x128 block that neighbouring lanes hold.
#pragma once

#include "core/quantized.h"
#include "sm90/vec8.cuh"

namespace octile::detail {

/// One lane's share. More vectors to a lane spare work, and fewer shorten the wait.
template <int kVectors>
struct BlockPart {
  static constexpr int kLanes = kBlock / (kVectors * kVecSize);
  /// The columns from one of a lane's vectors to the next.
  static constexpr int kStep = kLanes * kVecSize;

  Vec8 vectors[kVectors];

  static constexpr int kCount = kVectors * kVecSize;

  OCTILE_DEVICE float& operator[](int i) { return vectors[i / kVecSize][i % kVecSize]; }

  OCTILE_DEVICE static int first_col_in_block() { return lane_index() % kLanes * kVecSize; }

  /// Zeroes all but the first `count` columns from this lane's first.
  OCTILE_DEVICE void zero_from(int count) {
    if (count >= (kVectors - 1) * kStep + kVecSize) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / kVecSize * kStep + i % kVecSize >= count) (*this)[i] = 0.0F;
    }
  }

  /// The whole block's. All lanes call this.
  [[nodiscard]] OCTILE_DEVICE float amax() const {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      largest[i % 2] = max_or_nan(largest[i % 2], fabsf(vectors[i / kVecSize][i % kVecSize]));
    }
    float amax = max_or_nan(largest[0], largest[1]);
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      amax = max_or_nan(amax, __shfl_xor_sync(kAllLanes, amax, step));
    }
    return amax;
  }

  OCTILE_DEVICE void multiply_by(float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) (*this)[i] *= factor;
  }

  /// Returns the scale.
  OCTILE_DEVICE float divide_by_scale(const ScaleRule& rule, float amax) {
    const float scale = rule.scale_for(magnitude_bits(amax));
    multiply_by(1.0F / scale);
    return scale;
  }
  /// All lanes call this.
  OCTILE_DEVICE float divide_by_scale(const ScaleRule& rule) {
    return divide_by_scale(rule, amax());
  }
};

}  // namespace octile::detail
