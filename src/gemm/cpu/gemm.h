// The CPU back end for products. It runs the GPU's plans and scheduler, a cluster at a time.
#pragma once

#include <span>

#include "gemm/core/plan.h"
#include "gemm/core/product.h"

namespace octile::detail::cpu {

void run(Product product, const Plan& plan);
void run_list(std::span<const Problem> problems, const Plan& plan);

}  // namespace octile::detail::cpu
