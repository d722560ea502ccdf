// Checks on a product's weights and what goes with them, and their place in a Problem.
#pragma once

#include "check/scales.h"
#include "gemm/core/problem.h"
#include "gemm/epilogue/kinds.h"
#include "octile/gemm.h"

namespace octile::detail {

/// Sets the problem's N, weights and weight scales, given its K. The data must have been checked.
void take_weights(Checker& check, OperandNames names, const Operand& weights, Problem& problem,
                  bool is_grouped_over_k = false);

/// The same for a product with an activation, which also sets its epilogue.
ActivationParams take_activated_weights(Checker& check, OperandNames names, const Operand& weights,
                                        const Gate& gate, Problem& problem);

/// `[N]`, or `[G, N]`, with a value for each row of the weights.
Matrix check_bias(Checker& check, std::string_view name, const TensorView& bias,
                  std::string_view weights_name, const TensorView& weights);

}  // namespace octile::detail
