// The functions behind python/octile/_runtime/tuning.py. "Last" means this thread's latest product.
#include "host/tuning.h"

#include <algorithm>

#include "host/gpu.h"
#include "host/sources.h"
#include "host/specialize.h"
#include "python/export.h"

namespace octile::detail {
namespace {

/// It comes as bytes in a tensor on the cpu, or as None.
std::string_view cubin_argument(Positional& args) {
  const std::optional<TensorView> bytes = args.optional_tensor("cubin");
  if (!bytes) return {};
  return {static_cast<const char*>(bytes->data), static_cast<size_t>(bytes->size(0))};
}

TVMFFIAny call_tuning_table(Positional& args) {
  const StoredTable stored = read_table(args.integer("device"));
  const std::vector<TunedPlan>& entries = stored.table.entries();
  const auto specialized =
      std::ranges::count_if(entries, [](const TunedPlan& entry) { return !entry.cubin.empty(); });
  return result(record(stored.path.string(), entries.size(), specialized, stored.fault));
}

TVMFFIAny call_save_last_plan(Positional& args) {
  save_tuned(plan_probe().last_request, plan_probe().last_choice.plan, cubin_argument(args));
  return {};
}

TVMFFIAny call_use_tuning(Positional& args) { return result(use_tuning(args.flag("enabled"))); }

TVMFFIAny call_kernel_headers(Positional& /*args*/) { return result(std::string(kernel_headers())); }

TVMFFIAny call_last_program(Positional& /*args*/) {
  return result(specialized_program(plan_probe().last_request, plan_probe().last_choice.plan));
}

TVMFFIAny call_last_was_specialized(Positional& /*args*/) {
  return result(plan_probe().last_choice.specialized != nullptr);
}

/// Loads it on the last product's GPU.
TVMFFIAny call_force_kernel(Positional& args) {
  PlanProbe& probe = plan_probe();
  const std::string_view cubin = cubin_argument(args);
  probe.forced_kernel =
      cubin.empty() ? nullptr : Gpu(probe.last_request.hardware.device).load_gemm(cubin.data());
  return {};
}

}  // namespace
}  // namespace octile::detail

OCTILE_EXPORT(tuning_table)
OCTILE_EXPORT(save_last_plan)
OCTILE_EXPORT(use_tuning)
OCTILE_EXPORT(kernel_headers)
OCTILE_EXPORT(last_program)
OCTILE_EXPORT(last_was_specialized)
OCTILE_EXPORT(force_kernel)
