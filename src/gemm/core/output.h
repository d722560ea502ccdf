// Where a product goes, and the arithmetic between a finished sum and the stored element.
#pragma once

#include <cmath>

#include "core/matrix.h"

namespace octile::detail {

struct Output {
  Matrix values;
  /// Weight scales that do not change along K wait until here, and cost the mainloop nothing.
  Matrix column_scales;
  Matrix bias;
  Matrix residual;                       // shaped like `values`
  const float* scale_address = nullptr;  // if given, it replaces `scale`
  float scale = 1.0F;
  bool accumulate = false;
  /// Whether 8 columns that start on a multiple of 8 are one aligned vector, in any addend too.
  bool vectorized = false;

  // Head splits: after the first `head_left` of every `head_cols` columns, skip `head_gap`.
  int head_cols = 1;
  int head_left = 0;
  int head_gap = 0;

  [[nodiscard]] OCTILE_PORTABLE bool has_column_terms() const {
    return column_scales.data != nullptr || bias.data != nullptr;
  }
  [[nodiscard]] OCTILE_PORTABLE bool changes_sums() const {
    return has_column_terms() || scale_address != nullptr || scale != 1.0F;
  }
  /// What is added last of all, if it has an address.
  [[nodiscard]] OCTILE_PORTABLE const Matrix& addend() const {
    return accumulate ? values : residual;
  }
  [[nodiscard]] OCTILE_PORTABLE bool adds() const { return accumulate || residual.data != nullptr; }
  [[nodiscard]] OCTILE_PORTABLE float load_scale() const {
    return scale_address != nullptr ? *scale_address : scale;
  }

  /// The column of `values` that a column of the product goes to.
  [[nodiscard]] OCTILE_PORTABLE int column(int col) const {
    if (head_gap == 0) return col;
    return col + (col + head_cols - head_left) / head_cols * head_gap;
  }

  OCTILE_PORTABLE void store(int group, int row, int col, float value) const {
    const int at = column(col);
    values.store(group, row, at, adds() ? value + addend().load(group, row, at) : value);
  }
};

// Every kernel and the CPU go through the two functions below, and the build forbids the compiler
// to fuse or split them. That is why a row's bits depend on no part of the plan but a split of K.

/// Adds one K block's dot product to a running sum. `factor` is the product of its two scales.
OCTILE_PORTABLE float add_block(float sum, float dot, float factor) {
  return fmaf(dot, factor, sum);
}

OCTILE_PORTABLE float finish_sum(float sum, float column_scale, float bias, float out_scale) {
  return fmaf(sum, column_scale, bias) * out_scale;
}

}  // namespace octile::detail
