// Picks a call's plan: a tuned one, or else the planner's favourite.
#pragma once

#include <optional>

#include "gemm/plan/request.h"

namespace octile::detail {

/// Each thread caches its answers. With OCTILE_LOG_PLANS=1, each new one is printed on stderr.
SelectedPlan select_plan(const PlanRequest& request);

/// Lets tests and tuning look into this thread's planning, and overrule it.
struct PlanProbe {
  std::optional<Plan> forced;
  const void* forced_kernel = nullptr;  // specialized for `forced`
  PlanRequest last_request;
  SelectedPlan last_selected;
};
PlanProbe& plan_probe();

}  // namespace octile::detail
