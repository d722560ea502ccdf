// Estimates how long a plan takes.
#pragma once

#include "host/planner.h"

namespace octile::detail {

double estimate_us(const Plan& plan, const PlanRequest& request);

}  // namespace octile::detail
