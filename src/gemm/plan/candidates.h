// Lists the plans that are worth considering for a request, and ranks them.
#pragma once

#include <vector>

#include "gemm/plan/request.h"

namespace octile::detail {

struct Candidate {
  Plan plan;
  double estimated_us;
};

/// Fastest first, by their estimates. All are legal, and there is at least one.
std::vector<Candidate> candidate_plans(const PlanRequest& request);

}  // namespace octile::detail
