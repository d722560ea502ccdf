// The operations of python/octile/_ops/moe.py.
#include "host/moe.h"

#include "ffi/options.h"

namespace octile::detail {

OCTILE_OPERATION(moe) {
  const Operand x = args.operand("x");
  const Operand w_gate_up = args.operand("w_gate_up");
  const Operand w_down = args.operand("w_down");
  const TensorView topk_ids = args.tensor("topk_ids");
  const TensorView topk_weights = args.tensor("topk_weights");
  const TensorView out = args.result("out");
  MoeOptions options;
  options.gate = read_gate(args);
  args.read("gate_up_bias", options.gate_up_bias);
  args.read("down_bias", options.down_bias);
  args.read("expert_map", options.expert_map);
  read_scale_rule(args, options);
  finish_execution(args, options);
  const ExpertLayer layer =
      validate_moe(x, w_gate_up, w_down, topk_ids, topk_weights, out, options);
  return run_with_scratch(args, layer, options);
}

OCTILE_OPERATION(moe_route) {
  const Operand x = args.operand("x");
  const TensorView topk_ids = args.tensor("topk_ids");
  const Checker check = args.checker();
  const auto experts = args.get<int64_t>("num_experts");
  if (experts < 0) check.fail("num_experts is ", experts, "; it must not be negative");
  const TensorView all_experts{.rank = 1, .shape = {check.group_count("num_experts", experts)}};
  const RoutedTokens out{args.quantized_result("out.tokens"), args.result("out.offsets"),
                         args.result("out.rows")};
  if (args.results() == Results::kGiven) check.shape("offsets", out.offsets, all_experts);
  RouteOptions options{.zero_unused = args.results() == Results::kNew};
  args.read("expert_map", options.expert_map);
  read_scale_rule(args, options);
  args.finish(options);
  moe_route(x, topk_ids, out, options);
  return {};
}

OCTILE_OPERATION(moe_combine) {
  const TensorView y = args.tensor("y");
  const TensorView rows = args.tensor("rows");
  const TensorView topk_weights = args.tensor("topk_weights");
  const TensorView out = args.result("out");
  LaunchOptions options;
  args.finish(options);
  moe_combine(y, rows, topk_weights, out, options);
  return {};
}

}  // namespace octile::detail
