#include "host/weights.h"

#include <cmath>
#include <utility>

#include "host/views.h"

namespace octile::detail {
namespace {

/// Gate and up that were quantized apart have a row of blocks more than the two together, unless
/// they end late in a block. Then nothing tells the cases apart, and the usual rule holds.
bool halves_have_own_blocks(const Operand& weights, int half_rows) {
  if (!weights.scales || weights.scales->rank != weights.data.rank || half_rows == 1) return false;
  const int64_t scale_rows = weights.scales->size(-2);
  return scale_rows == 2 * ceil_div(half_rows, kBlock) &&
         scale_rows > ceil_div(2 * half_rows, kBlock);
}

}  // namespace

int take_weights(Checker& check, OperandNames names, const Operand& weights, Problem& problem,
                 bool is_grouped_over_k) {
  const TensorView& data = weights.data;
  if (problem.is_gated && data.size(-2) % 2 != 0) {
    check.fail(names.data, " has shape ", ShapeOf{data},
               "; it must have an even number of rows, the gate's and then as many for up");
  }
  problem.n = static_cast<int>(data.size(-2)) / (problem.is_gated ? 2 : 1);
  problem.weights = as_matrix(data);

  int up_scale_row = problem.is_gated ? problem.n : 0;
  ScalesView scales;
  if (problem.is_gated && halves_have_own_blocks(weights, problem.n)) {
    Operand padded = weights;
    up_scale_row = round_up(problem.n, kBlock);
    padded.data.shape[data.rank - 2] = 2 * int64_t{up_scale_row};
    scales = check_scales(check, names, padded);
  } else {
    scales = check_scales(check, names, weights);
  }
  // An empty sum must not meet a scale, which may be padding and hold anything.
  if (scales.one_per_row && problem.k > 0 && !is_grouped_over_k) {
    problem.output.column_scales = scales.scales().values.transposed();
  } else {
    problem.weight_scales = scales.scales();
  }
  return up_scale_row;
}

Matrix check_bias(Checker& check, std::string_view name, const TensorView& bias,
                  std::string_view weights_name, const TensorView& weights) {
  check.tensor(name, bias, kPlainTypes);
  const bool per_group = bias.rank == 2 && weights.rank == 3 && bias.size(0) == weights.size(0);
  if ((bias.rank != 1 && !per_group) || bias.size(-1) != weights.size(-2)) {
    check.fail(name, " has shape ", ShapeOf{bias}, " but ", weights_name, " has shape ",
               ShapeOf{weights}, "; ", name, " must be [N]", weights.rank == 3 ? " or [G, N]" : "");
  }
  Matrix matrix = as_matrix(bias);
  std::swap(matrix.group_stride, matrix.row_stride);
  return matrix;
}

Gating check_gate(const Checker& check, const Gate& gate) {
  if (!std::isfinite(gate.alpha) || !std::isfinite(gate.beta) || !(gate.limit > 0)) {
    check.fail("gate has alpha = ", gate.alpha, ", beta = ", gate.beta, " and limit = ", gate.limit,
               "; alpha and beta must be finite, and limit positive");
  }
  return {gate.alpha, gate.beta, gate.limit};
}

}  // namespace octile::detail
