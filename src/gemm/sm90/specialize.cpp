#include "gemm/sm90/specialize.h"

#include <sstream>

#include "gemm/plan/fields.h"
#include "gemm/sm90/pipeline/params.h"

namespace octile::detail {
namespace {

std::string literal(int value) { return std::to_string(value); }
std::string literal(OutputBuffer value) {
  return "OutputBuffer{" + literal(static_cast<int>(value)) + '}';
}

}  // namespace

std::string specialized_program(const PlanRequest& request, const Plan& plan) {
  const auto list = [](auto... values) { return '{' + ((literal(values) + ", ") + ...) + '}'; };
  std::ostringstream text;
  const auto define = [&](const char* declaration, const std::string& value) {
    text << "  static constexpr " << declaration << " = " << value << ";\n";
  };
  text << "#include \"gemm/sm90/kernel/specialized.cuh\"\n"
       << "namespace octile::detail {\n"
       << "static_assert(sizeof(GemmParams) == " << literal(sizeof(GemmParams)) << ");\n"
       << "struct Constants {\n";
  define("Plan kPlan", std::apply(list, plan_fields(plan)));
  define("Grouping kGrouping", "Grouping{" + literal(static_cast<int>(request.grouping)) + '}');
  define("int kGroups", literal(request.groups));
  define("Extent kExtent", list(request.rows, request.cols, request.k_blocks));
  define("bool kIsWgrad", request.is_wgrad() ? "true" : "false");
  text << "};\n"
       << "template __global__ void gemm_kernel<SpecializedConfig<Constants>>(\n"
       << "    const __grid_constant__ GemmParams, bool);\n"
       << "}\n";
  return text.str();
}

}  // namespace octile::detail
