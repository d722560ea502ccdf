// The operations of python/octile/_ops/gemm.py.
#include "gemm/gemm.h"

#include "ffi/options.h"
#include "ffi/values_on_host.h"

namespace octile::detail {
namespace {

/// Comes last.
GemmOptions read_gemm_options(Arguments& args) {
  GemmOptions options;
  read_output_options(args, options);
  if (args.has("gate.activation")) options.gate = read_gate(args);
  QuantizedOutput quantized;
  read_scale_rule(args, quantized);
  options.a_amax_floor = quantized.amax_floor;
  options.a_power_of_two = quantized.power_of_two;
  args.read("residual", options.residual);
  if (args.has("out.scales")) {
    quantized.scales = args.result("out.scales");
    options.quantized_out = quantized;
  }
  finish_execution(args, options);
  return options;
}

Routing read_routing(Arguments& args) {
  const std::array<Name, 3> names{"offsets", "indices", "counts"};  // as in Routing::Kind
  Routing routing;
  int given = 0;
  for (size_t kind = 0; kind < names.size(); ++kind) {
    if (!args.has(names[kind])) continue;
    routing = {static_cast<Routing::Kind>(kind), args.tensor(names[kind])};
    ++given;
  }
  if (given != 1)
    args.checker().fail("got ", given, " of offsets, indices and counts; pass just one");
  routing.alignment =
      args.get_or("alignment", routing.kind == Routing::Kind::kOffsets ? 1 : kBlock);
  args.read("gather", routing.gather);
  args.read("zero_padding", routing.zero_padding);
  routing.expected_rows = args.get_or("expected_rows", 0);
  // A new output with gaps between its heads starts as zeros.
  routing.zero_unused = args.results() == Results::kNew && !args.has("head_splits.left");
  return routing;
}

}  // namespace

OCTILE_OPERATION(gemm) {
  const Operand a = args.operand("a");
  const Operand b = args.operand("b");
  const TensorView out = args.result("out");
  const GemmOptions options = read_gemm_options(args);
  return run_with_scratch(args, validate_gemm(a, b, out, options), options);
}

OCTILE_OPERATION(grouped_gemm) {
  const Operand a = args.operand("a");
  const Operand b = args.operand("b");
  Routing routing = read_routing(args);
  const bool checks_values = args.get<bool>("check_routing");
  const TensorView out = args.result("out");
  const GemmOptions options = read_gemm_options(args);
  const Product product = validate_grouped_gemm(a, b, routing, out, options);
  if (checks_values) {
    const ValuesOnHost values(routing.values, options.stream);
    routing.values = values.view();
    check_routing(routing, product.groups.count, product.problem.m);
    if (routing.gather)
      check_gather(ValuesOnHost(*routing.gather, options.stream).view(), a.data.size(0));
  }
  return run_with_scratch(args, product, options);
}

OCTILE_OPERATION(grouped_wgrad) {
  const Operand a = args.operand("a");
  const Operand b = args.operand("b");
  const bool has_lengths = args.has("lengths");
  const TensorView offsets = has_lengths ? args.tensor("lengths") : args.tensor("offsets");
  const bool checks_values = args.get<bool>("check_routing");
  const TensorView out = args.result("out");
  const GemmOptions options = read_gemm_options(args);
  const Product product = validate_grouped_wgrad(a, b, offsets, out, options, has_lengths);
  if (checks_values) {
    const ValuesOnHost values(offsets, options.stream);
    check_routing({.values = values.view()}, product.groups.count,
                  product.flat_k.value_or(product.problem.k));
    check_wgrad_offsets(values.view(), product.problem.k);
  }
  return run_with_scratch(args, product, options);
}

}  // namespace octile::detail
