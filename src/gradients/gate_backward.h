// A checked backward pass through an activation, and the two back ends that run it.
#pragma once

#include "gemm/check/gate.h"
#include "gradients/derivatives.h"
#include "quantize/quantization.h"

namespace octile::detail {

struct GateBackward {
  enum Result { kActivation, kXGrad };

  /// Their `input`s are this step's, of the same shapes: `grad` and `x`.
  Quantization results[2];
  CheckedGate gate;
  Matrix row_weights;  // one row, or no address
  Matrix dots;         // or no address

  [[nodiscard]] OCTILE_PORTABLE const Matrix& grad() const { return results[kActivation].input; }
  [[nodiscard]] OCTILE_PORTABLE const Matrix& x() const { return results[kXGrad].input; }
  /// The rows and blocks of `grad`, which each part of `x` has too.
  [[nodiscard]] OCTILE_PORTABLE const Quantization& layout() const { return results[kActivation]; }

  [[nodiscard]] OCTILE_PORTABLE float weight(int row) const {
    if (row_weights.data == nullptr) return 1.0F;
    return static_cast<const float*>(row_weights.data)[row_weights.offset(0, 0, row)];
  }
  OCTILE_PORTABLE void store_dot(int row, int col_block, float dot) const {
    static_cast<float*>(dots.data)[dots.offset(0, row, col_block)] = dot;
  }
};

void launch(const Gpu& gpu, const GateBackward& job, Grid grid, const LaunchOptions& options);

namespace cpu {
void gate_backward(const GateBackward& job);
}

}  // namespace octile::detail
