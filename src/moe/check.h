// Checks the arguments of an expert layer and of its steps, and lowers them.
#pragma once

#include "gemm/check/products.h"
#include "moe/core/layer.h"
#include "octile/moe.h"

namespace octile::detail {

Sorting validate_sort(const TensorView& topk_ids, const SortedChoices& out,
                      const SortOptions& options);
TokenRouting validate_route(const Operand& x, const TensorView& topk_ids, const RoutedTokens& out,
                            const RouteOptions& options);
Combination validate_combine(const TensorView& y, const TensorView& rows,
                             const TensorView& topk_weights,
                             const std::optional<TensorView>& residual, const TensorView& out);
ExpertLayer validate_moe(const Operand& x, const Operand& w_gate_up, const Operand& w_down,
                         const TensorView& topk_ids, const TensorView& topk_weights,
                         const TensorView& out, const MoeOptions& options);

}  // namespace octile::detail
