// Lists the plans that are worth considering for a request. All are legal.
#pragma once

#include <vector>

#include "gemm/plan/request.h"

namespace octile::detail {

/// Those in which each CTA loads its own operands. There is at least one.
std::vector<Plan> unshared_plans(const PlanRequest& request);

/// Those with this kernel and split in which a cluster's CTAs share their loads.
std::vector<Plan> sharing_plans(const PlanRequest& request, int kernel, int k_splits);

/// Behind a kernel that releases it early, CTAs pair up on the first SMs that are free. Unless the
/// product waits for memory anyway, this adds stages until only one fits on an SM.
Plan with_own_sms(Plan plan, const PlanRequest& request);

}  // namespace octile::detail
