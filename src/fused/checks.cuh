// The checks that the fused steps share.
#pragma once

#include "check/scales.h"
#include "check/views.h"
#include "octile/fused.h"
#include "quantize/rows.cuh"

namespace octile::detail {

inline void check_rows(Checker& check, const TensorView& x) {
  check.tensor("x", x, kPlainTypes);
  check.rank("x", x, 1, 3, "[K], [rows, K] or [B, rows, K]");
}

/// `shape` is the result's. The caller checks that `out` is apart from the inputs.
inline RowOutput check_row_output(Checker& check, const Operand& out, const TensorView& shape,
                                  const FusedOptions& options) {
  const ScaleRule rule = check_scale_rule(check, options.amax_floor, options.power_of_two);
  return {.matrices = shape.rank > 2 ? static_cast<int>(shape.size(-3)) : 1,
          .rows = shape.rank > 1 ? static_cast<int>(shape.size(-2)) : 1,
          .cols = static_cast<int>(shape.size(-1)),
          .output = check_per_row_output(check, {"out", "out's scales"}, out, shape),
          .rule = rule};
}

}  // namespace octile::detail
