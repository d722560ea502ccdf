#include "gemm/select_plan.h"

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "gemm/plan/describe.h"
#include "gemm/plan/fields.h"
#include "gemm/plan/legality.h"
#include "gemm/plan/search.h"
#include "gemm/tuning/tuning.h"
#include "runtime/bounded_cache.h"

namespace octile::detail {
namespace {

struct RequestHash {
  size_t operator()(const PlanRequest& request) const {
    size_t hash = 0;
    std::apply([&](auto... field) { ((hash = hash * 1000003 + static_cast<int>(field)), ...); },
               request_fields(request));
    return hash;
  }
};

void log_plan(const PlanRequest& request, const Plan& plan, const char* origin) {
  static const bool is_wanted = [] {
    const char* setting = std::getenv("OCTILE_LOG_PLANS");
    return setting != nullptr && std::string_view(setting) == "1";
  }();
  if (!is_wanted) return;
  std::fprintf(stderr, "octile: %s -> %s (%s)\n", describe(request).c_str(), describe(plan).c_str(),
               origin);
}

SelectedPlan plan_afresh(const PlanRequest& request) {
  if (const std::optional<SelectedPlan> tuned = tuned_plan(request)) {
    log_plan(request, tuned->plan, tuned->specialized != nullptr ? "specialized" : "tuned");
    return *tuned;
  }
  const Plan plan = choose_plan(request);
  log_plan(request, plan, "estimated");
  return {plan};
}

}  // namespace

SelectedPlan select_plan(const PlanRequest& request) {
  PlanProbe& probe = plan_probe();
  probe.last_request = request;
  if (probe.forced) {
    if (!is_legal(*probe.forced, request)) {
      throw InvalidArgument("the forced plan is not legal for this problem");
    }
    return probe.last_selected = {*probe.forced, probe.forced_kernel};
  }

  // Room for a model's few shapes at every token count of a long prefill, in about 25 MB.
  thread_local BoundedCache<PlanRequest, SelectedPlan, RequestHash> cache(1 << 17);
  thread_local int cache_epoch = 0;
  if (const int epoch = tuning_epoch.load(std::memory_order_relaxed); epoch != cache_epoch) {
    cache.clear();
    cache_epoch = epoch;
  }
  return probe.last_selected = cache.get(request, [&] { return plan_afresh(request); });
}

PlanProbe& plan_probe() {
  thread_local PlanProbe probe;
  return probe;
}

}  // namespace octile::detail
