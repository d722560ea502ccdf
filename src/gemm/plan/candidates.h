// Lists the plans that are worth considering for a request. All are legal.
#pragma once

#include <vector>

#include "gemm/plan/request.h"

namespace octile::detail {

/// Those in which each CTA loads its own operands. There is at least one.
std::vector<Plan> unshared_plans(const PlanRequest& request);

/// Those with this kernel and split in which a cluster's CTAs share their loads.
std::vector<Plan> sharing_plans(const PlanRequest& request, int kernel, int k_splits);

}  // namespace octile::detail
