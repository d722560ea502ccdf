// Quantizes a tile's output in registers. The tile is 128 columns wide, so four lanes hold a row's
// whole block.
#pragma once

#include "core/quantized.h"
#include "sm90/warp.cuh"

namespace octile::detail {

inline constexpr int kBlockSums = kBlock / 2;

/// Divides each of the thread's two rows by its scale, and returns the scales. Only the first
/// `cols` columns count.
OCTILE_DEVICE float2 quantize_rows(const ScaleRule& rule, int cols, float* sums) {
  if (cols < kBlock) {
    const int lane_cols = cols - lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kBlockSums; ++i) {
      if (i / 4 * 8 + i % 2 >= lane_cols) sums[i] = 0.0F;
    }
  }
  float amax[2] = {};
#pragma unroll
  for (int i = 0; i < kBlockSums; ++i)
    amax[i / 2 % 2] = max_or_nan(amax[i / 2 % 2], fabsf(sums[i]));
  float scales[2];
  float inverses[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    amax[row] = max_or_nan(amax[row], __shfl_xor_sync(kAllLanes, amax[row], 1));
    amax[row] = max_or_nan(amax[row], __shfl_xor_sync(kAllLanes, amax[row], 2));
    scales[row] = rule.scale_for(magnitude_bits(amax[row]));
    inverses[row] = 1.0F / scales[row];
  }
#pragma unroll
  for (int i = 0; i < kBlockSums; ++i) sums[i] *= inverses[i / 2 % 2];
  return {scales[0], scales[1]};
}

}  // namespace octile::detail
