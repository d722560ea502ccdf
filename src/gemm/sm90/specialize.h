// Writes the program of a specialized kernel. Only tuning compiles one: see python/octile/_tune.
#pragma once

#include <string>

#include "gemm/plan/request.h"

namespace octile::detail {

/// Its kernel runs `plan` for requests that differ from this one only in their tokens. Not for
/// lists.
std::string specialized_program(const PlanRequest& request, const Plan& plan);

}  // namespace octile::detail
