// The Python binding. It uses only tvm-ffi's C ABI, so one binary serves every Python and torch.
//
// A call that needs scratch memory and can borrow none launches nothing, and returns the size that
// it needs. So does one that is given None for scratch, which serves to check the arguments.
#include <new>
#include <string>
#include <vector>

#include "host/gemm.h"
#include "host/moe.h"
#include "python/borrowed_scratch.h"
#include "python/export.h"

namespace octile::detail {
namespace {

template <class Job>
TVMFFIAny run_with_scratch(const Arguments& args, const Job& job, const ExecutionOptions& options) {
  const size_t needed = scratch_bytes(job);
  if (args.only_checks()) return result(needed);
  BorrowedScratch borrowed;
  std::span<std::byte> memory = options.scratch;
  if (needed > memory.size()) memory = borrowed.borrow(args.device(), needed);
  if (needed > memory.size()) return result(needed);
  run(job, Scratch(Checker(args.call()), memory, needed), options);
  return {};
}

TVMFFIAny run_gemm(Arguments& args, bool is_gated) {
  const Operand a = args.operand("a", "a's scales");
  const Operand b = args.operand("b", "b's scales");
  GemmOptions options;
  if (is_gated) args.read_gating(options);
  const TensorView out = args.tensor("out");
  args.read(options);
  return run_with_scratch(args, validate_gemm(a, b, out, options), options);
}

TVMFFIAny call_gemm(Arguments& args) { return run_gemm(args, false); }
TVMFFIAny call_gated_gemm(Arguments& args) { return run_gemm(args.renamed("gemm"), true); }

/// A batched `gemm` whose tensors each come with the order of their three axes. Permuting them in
/// Python would take as long as the rest of the call.
TVMFFIAny call_permuted_gemm(Arguments& args) {
  args.renamed("gemm");
  const Operand a{args.permuted_tensor("a"), args.permuted_tensor("a's scales")};
  const Operand b{args.permuted_tensor("b"), args.permuted_tensor("b's scales")};
  const TensorView out = args.permuted_tensor("out");
  GemmOptions options;
  args.read(options);
  return run_with_scratch(args, validate_gemm(a, b, out, options), options);
}

TVMFFIAny run_grouped_gemm(Arguments& args, bool is_gated) {
  const Operand a = args.operand("a", "a's scales");
  const Operand b = args.operand("b", "b's scales");
  const Routing routing = args.routing();
  GemmOptions options;
  if (is_gated) args.read_gating(options);
  const TensorView out = args.tensor("out");
  args.read(options);
  return run_with_scratch(args, validate_grouped_gemm(a, b, routing, out, options), options);
}

TVMFFIAny call_grouped_gemm(Arguments& args) { return run_grouped_gemm(args, false); }
TVMFFIAny call_gated_grouped_gemm(Arguments& args) {
  return run_grouped_gemm(args.renamed("grouped_gemm"), true);
}

TVMFFIAny run_grouped_wgrad(Arguments& args, bool has_lengths) {
  const Operand a = args.operand("a", "a's scales");
  const Operand b = args.operand("b", "b's scales");
  const TensorView offsets = args.tensor("offsets");
  const TensorView out = args.tensor("out");
  GemmOptions options;
  args.read(options);
  Product product = validate_grouped_wgrad(a, b, offsets, out, options);
  product.groups.holds_lengths = has_lengths;
  return run_with_scratch(args, product, options);
}

TVMFFIAny call_grouped_wgrad(Arguments& args) { return run_grouped_wgrad(args, false); }
TVMFFIAny call_grouped_wgrad_of_lengths(Arguments& args) {
  return run_grouped_wgrad(args.renamed("grouped_wgrad"), true);
}

TVMFFIAny call_moe(Arguments& args) {
  const Operand x = args.operand("x", "x's scales");
  const Operand w_gate_up = args.operand("w_gate_up", "w_gate_up's scales");
  const Operand w_down = args.operand("w_down", "w_down's scales");
  const TensorView topk_ids = args.tensor("topk_ids");
  const TensorView topk_weights = args.tensor("topk_weights");
  const TensorView out = args.tensor("out");
  MoeOptions options;
  options.gate = args.gate();
  options.gate_up_bias = args.optional_tensor("gate_up_bias");
  options.down_bias = args.optional_tensor("down_bias");
  args.read_route_options(options);
  args.read(options);
  const ExpertLayer layer =
      validate_moe(x, w_gate_up, w_down, topk_ids, topk_weights, out, options);
  return run_with_scratch(args, layer, options);
}

TVMFFIAny call_moe_route(Arguments& args) {
  const Operand x = args.operand("x", "x's scales");
  const TensorView topk_ids = args.tensor("topk_ids");
  const RoutedTokens out{args.operand("tokens", "tokens' scales"), args.tensor("offsets"),
                         args.tensor("rows")};
  RouteOptions options;
  args.read_route_options(options);
  args.read(options);
  moe_route(x, topk_ids, out, options);
  return {};
}

TVMFFIAny call_moe_combine(Arguments& args) {
  const TensorView y = args.tensor("y");
  const TensorView rows = args.tensor("rows");
  const TensorView topk_weights = args.tensor("topk_weights");
  const TensorView out = args.tensor("out");
  LaunchOptions options;
  args.read(options);
  moe_combine(y, rows, topk_weights, out, options);
  return {};
}

TVMFFIAny call_check_routing(Arguments& args) {
  const Routing routing = args.routing();
  const int groups = args.integer("groups");
  check_routing(routing, groups, args.integer("rows"));
  return {};
}

/// The function that runs a prepared list takes any tensor on its device, to find the stream.
int run_list(void* list, const TVMFFIAny* values, int32_t count, TVMFFIAny* out) {
  return translate_errors(out, [&] {
    Arguments args("gemm_list", values, count);
    args.optional_tensor("out");
    static_cast<const GemmList*>(list)->run(args.stream());
    return TVMFFIAny{};
  });
}

/// Returns the scratch bytes it lacks, or a function that runs the list.
TVMFFIAny call_gemm_list(Arguments& args) {
  std::vector<ListProblem> problems(args.integer("the count"));
  for (ListProblem& problem : problems) {
    problem = {args.operand("a", "a's scales"), args.operand("b", "b's scales"),
               args.tensor("out")};
    args.read(problem.options);
  }
  ExecutionOptions options;
  args.read(options);
  if (options.scratch.empty()) {
    if (const size_t needed = gemm_list_scratch_bytes(problems)) return result(needed);
  }
  TVMFFIAny function{};
  function.type_index = kTVMFFIFunction;
  const auto destroy = [](void* list) { delete static_cast<GemmList*>(list); };
  if (TVMFFIFunctionCreate(new GemmList(problems, options), run_list, destroy, &function.v_ptr)) {
    throw std::bad_alloc();
  }
  return function;
}

QuantizeOptions quantize_options(Arguments& args) {
  QuantizeOptions options;
  options.amax_floor = args.number("amax_floor");
  options.power_of_two = args.flag("power_of_two");
  options.counts = args.optional_tensor("counts");
  options.offsets = args.optional_tensor("offsets");
  args.read(options);
  return options;
}

TVMFFIAny call_quantize(Arguments& args) {
  const TensorView x = args.tensor("x");
  const Operand out = args.operand("out", "out's scales");
  quantize(x, out, quantize_options(args));
  return {};
}

TVMFFIAny call_quantize_with_transpose(Arguments& args) {
  const TensorView x = args.tensor("x");
  const Operand transposed = args.operand("transposed", "transposed's scales");
  std::optional<Operand> out;
  if (!args.skip_none()) out = args.operand("out", "out's scales");
  quantize_with_transpose(x, out, transposed, quantize_options(args));
  return {};
}

TVMFFIAny call_dequantize(Arguments& args) {
  const Operand x = args.operand("x", "x's scales");
  const TensorView out = args.tensor("out");
  LaunchOptions options;
  args.read(options);
  dequantize(x, out, options);
  return {};
}

}  // namespace
}  // namespace octile::detail

OCTILE_EXPORT(gemm)
OCTILE_EXPORT(gated_gemm)
OCTILE_EXPORT(permuted_gemm)
OCTILE_EXPORT(grouped_gemm)
OCTILE_EXPORT(gated_grouped_gemm)
OCTILE_EXPORT(grouped_wgrad)
OCTILE_EXPORT(grouped_wgrad_of_lengths)
OCTILE_EXPORT(moe)
OCTILE_EXPORT(moe_route)
OCTILE_EXPORT(moe_combine)
OCTILE_EXPORT(check_routing)
OCTILE_EXPORT(gemm_list)
OCTILE_EXPORT(quantize)
OCTILE_EXPORT(quantize_with_transpose)
OCTILE_EXPORT(dequantize)
