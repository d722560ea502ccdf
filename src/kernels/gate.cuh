// The gated activation and its quantization, on a thread's sums.
//
// A gated tile is 128 gate columns followed by the same 128 up columns. So a thread holds both
// factors of each of its outputs, and four lanes hold a row's whole block of 128.
#pragma once

#include "core/gating.h"
#include "sm90/warp.cuh"

namespace octile::detail {

inline constexpr int kGatedSums = kBlock / 2;

/// Leaves the outputs in place of the gates.
OCTILE_DEVICE void activate(const Gating& gating, float (&sums)[2 * kGatedSums]) {
  if (gating.limit <= kFloatMax) {
#pragma unroll
    for (int i = 0; i < kGatedSums; ++i) {
      sums[i] = gating.limited_gate(sums[i]);
      sums[kGatedSums + i] = gating.limited_up(sums[kGatedSums + i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kGatedSums; ++i) sums[i] = gating.activate(sums[i], sums[kGatedSums + i]);
}

/// Divides each of the thread's two rows by its scale, and returns the scales. Only the first
/// `cols` columns count.
OCTILE_DEVICE float2 quantize_rows(const ScaleRule& rule, int cols, float (&sums)[2 * kGatedSums]) {
  if (cols < kBlock) {
    const int lane_cols = cols - lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kGatedSums; ++i) {
      if (i / 4 * 8 + i % 2 >= lane_cols) sums[i] = 0.0F;
    }
  }
  float amax[2] = {};
#pragma unroll
  for (int i = 0; i < kGatedSums; ++i)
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
  for (int i = 0; i < kGatedSums; ++i) sums[i] *= inverses[i / 2 % 2];
  return {scales[0], scales[1]};
}

}  // namespace octile::detail
