// The functions behind python/octile/_runtime/planner.py. "Last" means this thread's latest
// product.
#include <string>
#include <tuple>

#include "host/cost_model.h"
#include "host/fields.h"
#include "host/planner.h"
#include "python/export.h"

namespace octile::detail {
namespace {

TVMFFIAny call_kernels(Positional& /*args*/) {
  static constexpr const char* kLayouts[] = {"per_block", "per_row", "swapped", "outer"};
  std::string text;
  for (const KernelShape& shape : kKernels) {
    const char* layout =
        shape.side_by_side ? "side_by_side" : kLayouts[static_cast<int>(shape.layout)];
    text += record(layout, shape.tile().rows, shape.tile().cols, shape.is_list, shape.operands,
                   shape.epilogue != EpilogueKind::kPlain);
  }
  return result(text);
}

std::string integer_record(const auto& fields) {
  return std::apply([](auto... field) { return record(static_cast<int>(field)...); }, fields);
}

void read_integers(Positional& args, const auto& fields) {
  std::apply([&]<class... Field>(
                 Field&... field) { ((field = static_cast<Field>(args.integer("field"))), ...); },
             fields);
}

auto all_fields(auto& request) {
  const auto clusters =
      std::apply([](auto&... count) { return std::tie(count...); }, request.hardware.clusters);
  return std::tuple_cat(request_fields(request), std::tie(request.hardware.sms), clusters,
                        std::tie(request.hardware.memory_gb_per_s));
}

TVMFFIAny call_last_request(Positional& /*args*/) {
  return result(integer_record(all_fields(plan_probe().last_request)));
}

TVMFFIAny call_assume_request(Positional& args) {
  read_integers(args, all_fields(plan_probe().last_request));
  return {};
}

TVMFFIAny call_last_plan(Positional& /*args*/) {
  return result(integer_record(plan_fields(plan_probe().last_choice.plan)));
}

TVMFFIAny call_candidate_plans(Positional& /*args*/) {
  std::string text;
  for (const Candidate& candidate : candidate_plans(plan_probe().last_request)) {
    text += integer_record(plan_fields(candidate.plan));
  }
  return result(text);
}

TVMFFIAny call_analyze_plan(Positional& args) {
  Plan plan;
  read_integers(args, plan_fields(plan));
  const PlanRequest& request = plan_probe().last_request;
  if (!is_legal(plan, request)) throw InvalidArgument("the plan is not legal for this problem");
  const Analysis analysis = analyze(plan, request);
  return result(std::apply([&](auto... traits) { return record(analysis.rough_us, traits...); },
                           analysis.traits));
}

TVMFFIAny call_force_plan(Positional& args) {
  plan_probe().forced.reset();
  if (args.done()) return {};
  Plan plan;
  read_integers(args, plan_fields(plan));
  plan_probe().forced = plan;
  return {};
}

}  // namespace
}  // namespace octile::detail

OCTILE_EXPORT(kernels)
OCTILE_EXPORT(last_request)
OCTILE_EXPORT(assume_request)
OCTILE_EXPORT(last_plan)
OCTILE_EXPORT(candidate_plans)
OCTILE_EXPORT(analyze_plan)
OCTILE_EXPORT(force_plan)
