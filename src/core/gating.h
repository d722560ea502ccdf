// The gated activation between an expert's two products, and the quantization that may follow it.
#pragma once

#include "core/quantization.h"

namespace octile::detail {

/// A gated product's weights have two halves of N rows. Output column c is made from gate row c
/// and up row N + c.
struct Gating {
  /// Up's 128x128 scales can start on any multiple of this and still be shared by runs of columns.
  static constexpr int kScaleRun = 64;

  float alpha = 1.0F;
  float beta = 0.0F;
  float limit = 0.0F;
  /// The row at which up starts, as its scales count: N, or the next block if they are its own.
  int up_scale_row = 0;
  /// If they have an address, the output is quantized, and these are its 1x128 scales.
  Matrix out_scales;
  ScaleRule rule;

  [[nodiscard]] OCTILE_PORTABLE bool quantizes() const { return out_scales.data != nullptr; }

  // Both limits let NaN through.
  [[nodiscard]] OCTILE_PORTABLE float limited_gate(float gate) const { return lesser(gate, limit); }
  [[nodiscard]] OCTILE_PORTABLE float limited_up(float up) const {
    return clamp(up, -limit, limit);
  }

  /// Takes values that have been limited, and `sigmoid(alpha * gate)`.
  [[nodiscard]] OCTILE_PORTABLE float activate(float gate, float sigmoid, float up) const {
    return gate * sigmoid * (up + beta);
  }

  OCTILE_PORTABLE void store_scale(int group, int row, int col, float scale) const {
    static_cast<float*>(out_scales.data)[out_scales.offset(group, row, col / kBlock)] = scale;
  }
};

}  // namespace octile::detail
