#include "gemm/check/weights.h"

#include <utility>

#include "check/views.h"
#include "gemm/check/gate.h"

namespace octile::detail {
namespace {

/// Whether gate and up, of `half_rows` each, have 128x128 blocks of their own.
bool are_quantized_apart(const Checker& check, OperandNames names, const Operand& weights,
                         int half_rows, std::optional<bool> is_said) {
  if (!weights.scales || weights.scales->rank != weights.data.rank) return false;
  const int64_t scale_rows = weights.scales->size(-2);
  if (half_rows % kBlock == 0 || scale_rows == 1 || scale_rows == 2 * int64_t{half_rows}) {
    return false;  // no block holds rows of both
  }
  const bool fits_apart = scale_rows == 2 * ceil_div(half_rows, kBlock);
  const bool fits_whole = scale_rows == ceil_div(2 * half_rows, kBlock);
  if (fits_apart && fits_whole && !is_said) {
    check.fail(names.data, " has ", half_rows, " rows each of gate and up, and ", scale_rows,
               " rows of 128x128 scales, which it has whether they were quantized apart or as one ",
               "matrix; say which, with the gate's quantized_apart");
  }
  if (fits_apart != fits_whole && is_said.value_or(fits_apart) != fits_apart) {
    check.fail("the gate's quantized_apart is ", fits_apart ? "false" : "true", " but ",
               names.scales, " has shape ", ShapeOf{*weights.scales}, ", which says otherwise");
  }
  return fits_apart && is_said.value_or(true);
}

void take_scales(const ScalesView& scales, Problem& problem, bool is_grouped_over_k) {
  // An empty sum must not meet a scale, which may be padding and hold anything.
  if (scales.one_per_row && problem.k > 0 && !is_grouped_over_k) {
    problem.output.column_scales = scales.scales().values.transposed();
  } else {
    problem.weight_scales = scales.scales();
  }
}

}  // namespace

void take_weights(Checker& check, OperandNames names, const Operand& weights, Problem& problem,
                  bool is_grouped_over_k) {
  problem.n = static_cast<int>(weights.data.size(-2));
  problem.weights = as_matrix(weights.data);
  take_scales(check_scales(check, names, weights), problem, is_grouped_over_k);
}

ActivationParams take_activated_weights(Checker& check, OperandNames names, const Operand& weights,
                                        const Gate& gate, Problem& problem) {
  auto [epilogue, activation] = check_gate(check, gate);
  problem.epilogue = epilogue;
  if (parts_of(problem.epilogue) == 1) {
    take_weights(check, names, weights, problem);
    return activation;
  }
  const TensorView& data = weights.data;
  if (data.size(-2) % 2 != 0) {
    check.fail(names.data, " has shape ", ShapeOf{data},
               "; it must have an even number of rows, the gate's and then as many for up");
  }
  problem.n = static_cast<int>(data.size(-2) / 2);
  problem.weights = as_matrix(data);

  const bool is_apart = are_quantized_apart(check, names, weights, problem.n, gate.quantized_apart);
  activation.up_scale_row = is_apart ? round_up(problem.n, kBlock) : problem.n;
  Operand as_scales_count = weights;
  as_scales_count.data.shape[data.rank - 2] = 2 * int64_t{activation.up_scale_row};
  take_scales(check_scales(check, names, as_scales_count), problem, /*is_grouped_over_k=*/false);
  return activation;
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

}  // namespace octile::detail
