// The functions behind python/octile/_runtime/planner.py. "Last" means this thread's latest
// product.
#include <sstream>

#include "check/checker.h"
#include "ffi/containers.h"
#include "gemm/plan/describe.h"
#include "gemm/plan/fields.h"
#include "gemm/plan/legality.h"
#include "gemm/planner/features.h"
#include "gemm/planner/search.h"
#include "gemm/select_plan.h"

namespace octile::detail {
namespace {

ffi::Array<Record> describe_kernels() {
  ffi::Array<Record> records;
  for (const KernelShape& shape : kKernels) {
    std::ostringstream operands;
    operands << shape.operands;
    records.push_back({{"layout", layout_name(shape)},
                       {"tile_rows", shape.tile().rows},
                       {"tile_cols", shape.tile().cols},
                       {"is_list", shape.is_list},
                       {"can_gather", shape.has_gathering_form()},
                       {"operands", operands.str()},
                       {"epilogue", name_of(shape.epilogue)}});
  }
  return records;
}

auto all_fields(auto& request) {
  const auto clusters =
      std::apply([](auto&... count) { return std::tie(count...); }, request.hardware.clusters);
  return std::tuple_cat(request_fields(request), std::tie(request.hardware.sms), clusters,
                        std::tie(request.hardware.memory_gb_per_s));
}

Plan plan_from(const Integers& fields) {
  Plan plan;
  assign_integers(plan_fields(plan), fields);
  return plan;
}

Integers last_request() { return as_integers(all_fields(plan_probe().last_request)); }

void assume_request(const Integers& fields) {
  assign_integers(all_fields(plan_probe().last_request = {}), fields);
}

Integers last_plan() { return as_integers(plan_fields(plan_probe().last_selected.plan)); }

ffi::Array<Integers> last_candidates() {
  ffi::Array<Integers> plans;
  for (const Candidate& candidate : candidate_plans(plan_probe().last_request)) {
    plans.push_back(as_integers(plan_fields(candidate.plan)));
  }
  return plans;
}

Estimate estimate_for_last(const Plan& plan) {
  if (!is_legal(plan, plan_probe().last_request)) {
    TVM_FFI_THROW(ValueError) << "the plan is not legal for this problem";
  }
  return {plan, plan_probe().last_request};
}

double rough_us(const Integers& fields) { return estimate_for_last(plan_from(fields)).total_us; }

/// Names and values in turn, in the order of the network's inputs.
ffi::Array<ffi::Any> named_features(const Integers& fields) {
  const Plan plan = plan_from(fields);
  ffi::Array<ffi::Any> items;
  for (const auto& [name, value] :
       features_of(plan, plan_probe().last_request, estimate_for_last(plan))) {
    items.push_back(name);
    items.push_back(value);
  }
  return items;
}

std::string name_plan(const Integers& fields) {
  const Plan plan = plan_from(fields);
  if (plan.kernel < 0 || plan.kernel >= kKernelCount) {
    TVM_FFI_THROW(ValueError) << "there is no kernel " << plan.kernel;
  }
  return short_name(plan);
}

void force_plan(const ffi::Optional<Integers>& fields) {
  plan_probe().forced.reset();
  if (fields.has_value()) plan_probe().forced = plan_from(fields.value());
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernels, describe_kernels)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(last_request, last_request)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(assume_request, assume_request)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(last_plan, last_plan)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(candidate_plans, last_candidates)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rough_us, rough_us)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(features, named_features)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(name_plan, name_plan)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(force_plan, force_plan)

}  // namespace octile::detail
