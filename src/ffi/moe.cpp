// The operations of python/octile/_ops/moe.py.
#include "moe/moe.h"

#include "ffi/options.h"
#include "ffi/values_on_host.h"
#include "octile/router.h"

namespace octile::detail {
namespace {

/// For a validated call.
void check_values(const TensorView& topk_ids, const Sorting& sorting, const auto& options) {
  const ValuesOnHost ids(topk_ids, options.stream);
  const int experts = sorting.topk.experts;
  if (!options.expert_map) return check_topk_ids(ids.view(), experts);
  check_topk_ids(ids.view(), experts, ValuesOnHost(*options.expert_map, options.stream).view());
}

TensorView read_offsets(Arguments& args) {
  const Checker check = args.checker();
  const auto experts = args.get<int64_t>("num_experts");
  if (experts < 0) check.fail("num_experts is ", experts, "; it must not be negative");
  const TensorView all_experts{.rank = 1, .shape = {check.group_count("num_experts", experts)}};
  const TensorView offsets = args.result("out.offsets");
  if (args.results() == Results::kGiven) check.shape("offsets", offsets, all_experts);
  return offsets;
}

/// Whether `text` is the second of two words.
bool is_second_word(const Checker& check, std::string_view name, std::string_view text,
                    std::string_view first, std::string_view second) {
  if (text != first && text != second) {
    check.fail(name, " is '", text, "'; it must be '", first, "' or '", second, "'");
  }
  return text == second;
}

}  // namespace

OCTILE_OPERATION(moe_choose) {
  const TensorView logits = args.tensor("logits");
  const int top_k = args.get<int>("top_k");
  const Checker check = args.checker();
  ChooseOptions options;
  if (is_second_word(check, "scoring", args.get<std::string_view>("scoring"), "softmax",
                     "sigmoid")) {
    options.scoring = Scoring::kSigmoid;
  }
  args.read("bias", options.bias);
  args.read("groups", options.groups);
  args.read("top_groups", options.top_groups);
  if (is_second_word(check, "group_score", args.get<std::string_view>("group_score"), "top2_sum",
                     "max")) {
    options.group_score = GroupScore::kMax;
  }
  args.read("renormalize", options.renormalize);
  args.read("scale", options.scale);
  args.read("shared_experts", options.shared_experts);
  if (args.has("shared_weight")) options.shared_weight = args.get<float>("shared_weight");
  if (args.has("shared_weight.tensor")) options.shared_weight = args.tensor("shared_weight.tensor");
  if ((args.has("shared_weight") || args.has("shared_weight.tensor")) &&
      options.shared_experts == 0)
    check.fail("got shared_weight, but shared_experts is 0; say how many there are");
  const Choices out{args.result("out.ids"), args.result("out.weights")};
  args.finish(options);
  moe_choose(logits, top_k, out, options);
  return {};
}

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
  args.read("residual", options.residual);
  const bool checks_values = args.get<bool>("check_routing");
  read_scale_rule(args, options);
  finish_execution(args, options);
  const ExpertLayer layer =
      validate_moe(x, w_gate_up, w_down, topk_ids, topk_weights, out, options);
  if (checks_values) check_values(topk_ids, layer.routing.sorting, options);
  return run_with_scratch(args, layer, options);
}

OCTILE_OPERATION(moe_sort) {
  const TensorView topk_ids = args.tensor("topk_ids");
  const SortedChoices out{read_offsets(args), args.result("out.rows"), args.result("out.tokens")};
  SortOptions options;
  args.read("expert_map", options.expert_map);
  const bool checks_values = args.get<bool>("check_routing");
  args.finish(options);
  if (checks_values) check_values(topk_ids, validate_sort(topk_ids, out, options), options);
  moe_sort(topk_ids, out, options);
  return {};
}

OCTILE_OPERATION(moe_route) {
  const Operand x = args.operand("x");
  const TensorView topk_ids = args.tensor("topk_ids");
  const TensorView offsets = read_offsets(args);
  const RoutedTokens out{args.quantized_result("out.tokens"), offsets, args.result("out.rows")};
  RouteOptions options{.zero_unused = args.results() == Results::kNew};
  args.read("expert_map", options.expert_map);
  read_scale_rule(args, options);
  const bool checks_values = args.get<bool>("check_routing");
  args.finish(options);
  if (checks_values)
    check_values(topk_ids, validate_route(x, topk_ids, out, options).sorting, options);
  moe_route(x, topk_ids, out, options);
  return {};
}

OCTILE_OPERATION(moe_combine) {
  const TensorView y = args.tensor("y");
  const TensorView rows = args.tensor("rows");
  const TensorView topk_weights = args.tensor("topk_weights");
  const TensorView out = args.result("out");
  const auto residual = args.get<std::optional<TensorView>>("residual");
  LaunchOptions options;
  args.finish(options);
  moe_combine(y, rows, topk_weights, out, options, residual);
  return {};
}

}  // namespace octile::detail
