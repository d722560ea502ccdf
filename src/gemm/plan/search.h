// Ranks a request's plans by their estimated times.
#pragma once

#include <vector>

#include "gemm/plan/request.h"

namespace octile::detail {

struct Candidate {
  Plan plan;
  double estimated_us;
};

/// The planner's choice. A call waits for it, so it looks at only the more promising plans.
Plan choose_plan(const PlanRequest& request);

/// Every plan: the choice, and then the others, fastest first.
std::vector<Candidate> candidate_plans(const PlanRequest& request);

}  // namespace octile::detail
