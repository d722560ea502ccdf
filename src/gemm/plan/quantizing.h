// When a product quantizes its tokens itself.
#pragma once

#include <optional>

#include "gemm/plan/request.h"

namespace octile::detail {

/// A plan that gives the bits of a quantizer and then `plan`, if there is one that is faster.
std::optional<Plan> quantizing_plan(const Plan& plan, const PlanRequest& request);

}  // namespace octile::detail
