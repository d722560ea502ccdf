// One product's matrices and sizes, in the form that the kernels and the CPU back end share.
#pragma once

#include "core/groups.h"
#include "core/matrix.h"
#include "gemm/core/output.h"
#include "gemm/epilogue/kinds.h"

namespace octile::detail {

/// The bytes of K in one pipeline stage: a block of e4m3, or half as many 16-bit elements.
inline constexpr int kStageRowBytes = 128;

OCTILE_PORTABLE constexpr int k_per_stage(DType operands) {
  return kStageRowBytes / element_bytes(operands);
}

/// Which of the stored tokens each row of a product reads.
struct RowGather {
  const int* indices = nullptr;  // or row r reads token r
  int64_t stride = 1;
  int tokens = 0;

  [[nodiscard]] OCTILE_PORTABLE bool is_used() const { return indices != nullptr; }
  /// -1 for a row of zeros.
  [[nodiscard]] OCTILE_PORTABLE int token(int row) const {
    const int index = indices[row * stride];
    return 0 <= index && index < tokens ? index : -1;
  }
};

/// Tokens are the rows of `a` and of the output. Weights are the rows of `b`, the output's columns.
struct Problem {
  int m = 0;
  int n = 0;
  int k = 0;
  EpilogueKind epilogue = EpilogueKind::kPlain;
  Matrix tokens;
  Matrix weights;
  Scales token_scales;
  Scales weight_scales;
  Output output;
  RowGather gather;

  [[nodiscard]] OCTILE_PORTABLE int stored_tokens() const {
    return gather.is_used() ? gather.tokens : m;
  }
  [[nodiscard]] OCTILE_PORTABLE int weight_rows() const { return parts_of(epilogue) * n; }
  [[nodiscard]] OCTILE_PORTABLE Extent extent() const {
    return {m, n, ceil_div(k, k_per_stage(weights.dtype))};
  }
};

}  // namespace octile::detail
