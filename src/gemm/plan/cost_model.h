// A rough model of how long a plan takes. correction.h refines it.
#pragma once

#include <array>

#include "gemm/plan/candidates.h"

namespace octile::detail {

/// Numbers between 0 and about 1 that describe a plan and what limits it. Sizes level off in
/// them, so problems far beyond those that were timed still look familiar.
using Traits = std::array<float, 70>;

struct Analysis {
  double rough_us;
  Traits traits;
};

Analysis analyze(const Plan& plan, const PlanRequest& request);

}  // namespace octile::detail
