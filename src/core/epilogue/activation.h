// The settings of the epilogues that apply an activation, and of the quantization that may follow.
#pragma once

#include "core/quantization.h"

namespace octile::detail {

struct ActivationParams {
  // A sigmoid is taken of `alpha * g + cubic * g^3`.
  float alpha = 1.0F;
  float cubic = 0.0F;
  float beta = 0.0F;
  float limit = 0.0F;
  /// The row at which up starts, as its scales count: N, or the next block if they are its own.
  int up_scale_row = 0;
  /// If they have an address, the output is quantized, and these are its 1x128 scales.
  Matrix out_scales;
  ScaleRule rule;

  [[nodiscard]] OCTILE_PORTABLE bool quantizes() const { return out_scales.data != nullptr; }

  OCTILE_PORTABLE void store_scale(int group, int row, int col, float scale) const {
    static_cast<float*>(out_scales.data)[out_scales.offset(group, row, col / kBlock)] = scale;
  }
};

}  // namespace octile::detail
