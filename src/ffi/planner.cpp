// The functions behind python/octile/_runtime/planner.py. "Last" means this thread's latest
// product.
#include <sstream>

#include "host/checker.h"
#include "host/cost_model.h"
#include "host/fields.h"
#include "host/planner.h"
#include "ffi/containers.h"

namespace octile::detail {
namespace {

ffi::Array<Record> describe_kernels() {
  static constexpr const char* kLayouts[] = {"per_block", "per_row", "swapped", "outer"};
  ffi::Array<Record> records;
  for (const KernelShape& shape : kKernels) {
    const char* layout =
        shape.side_by_side ? "side_by_side" : kLayouts[static_cast<int>(shape.layout)];
    std::ostringstream operands;
    operands << shape.operands;
    records.push_back({{"layout", layout},
                       {"tile_rows", shape.tile().rows},
                       {"tile_cols", shape.tile().cols},
                       {"is_list", shape.is_list},
                       {"operands", operands.str()},
                       {"epilogue", with_epilogue(shape.epilogue, [](auto kind) { return kind.kName; })}});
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
  assign_integers(all_fields(plan_probe().last_request), fields);
}

Integers last_plan() { return as_integers(plan_fields(plan_probe().last_choice.plan)); }

ffi::Array<Integers> last_candidates() {
  ffi::Array<Integers> plans;
  for (const Candidate& candidate : candidate_plans(plan_probe().last_request)) {
    plans.push_back(as_integers(plan_fields(candidate.plan)));
  }
  return plans;
}

Record analyze_plan(const Integers& fields) {
  const Plan plan = plan_from(fields);
  const PlanRequest& request = plan_probe().last_request;
  if (!is_legal(plan, request)) {
    TVM_FFI_THROW(ValueError) << "the plan is not legal for this problem";
  }
  const Analysis analysis = analyze(plan, request);
  return {{"rough_us", analysis.rough_us},
          {"traits", ffi::Array<float>(analysis.traits.begin(), analysis.traits.end())}};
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
TVM_FFI_DLL_EXPORT_TYPED_FUNC(analyze_plan, analyze_plan)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(force_plan, force_plan)

}  // namespace octile::detail
