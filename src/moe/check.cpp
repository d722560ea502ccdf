#include "moe/check.h"

#include <cmath>

#include "gemm/check/weights.h"

namespace octile::detail {
namespace {

TensorView matrix_shape(int64_t rows, int64_t cols) { return {.rank = 2, .shape = {rows, cols}}; }

void check_choice_count(const Checker& check, std::string_view name, const TensorView& topk,
                        int64_t hidden) {
  const double elements = 1.0 * static_cast<double>(topk.size(0)) * static_cast<double>(hidden);
  if (topk.size(1) > kMaxTopK || topk.size(0) * topk.size(1) > kMaxExtent || elements > 0x1p40) {
    check.fail(name, " has shape ", ShapeOf{topk}, "; at most ", kMaxTopK, " choices a token, ",
               kMaxExtent, " in all and 2^40 elements of tokens are supported; split the call");
  }
}

/// For ids whose type and rank have been checked.
TopkIds check_choices(Checker& check, const TensorView& topk_ids, int64_t hidden, int experts,
                      const std::optional<TensorView>& map) {
  check_choice_count(check, "topk_ids", topk_ids, hidden);
  TopkIds topk{as_matrix(topk_ids), static_cast<int>(topk_ids.size(0)),
               static_cast<int>(topk_ids.size(1)), experts};
  if (map) {
    check.tensor("expert_map", *map, {DType::kInt32});
    check.rank("expert_map", *map, 1, 1, "[all experts]");
    topk.map = as_matrix(*map);
    topk.map_size = static_cast<int>(map->size(0));
    topk.has_map = true;
  }
  return topk;
}

/// Everything but where the results go.
template <class Options>
TokenRouting check_tokens_and_choices(Checker& check, const Operand& x, const TensorView& topk_ids,
                                      int experts, const Options& options) {
  check.tensor("x", x.data,
               {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4M3});
  check.rank("x", x.data, 2, 2, "[tokens, hidden]");
  if (x.scales && x.data.dtype != DType::kFloat8E4M3) {
    check.fail("x is ", x.data.dtype, " and has scales; only float8_e4m3fn data may");
  }
  check.tensor("topk_ids", topk_ids, {DType::kInt32, DType::kInt64});
  if (topk_ids.rank != 2 || topk_ids.size(0) != x.data.size(0)) {
    check.fail("topk_ids has shape ", ShapeOf{topk_ids}, " but x has shape ", ShapeOf{x.data},
               "; topk_ids must be [", x.data.size(0), ", top_k]");
  }
  return {.sorting = {check_choices(check, topk_ids, x.data.size(1), experts, options.expert_map)},
          .hidden = static_cast<int>(x.data.size(1)),
          .input = {as_matrix(x.data), check_scales(check, {"x", "x's scales"}, x).scales()},
          .rule = check_scale_rule(check, options.amax_floor, options.power_of_two)};
}

/// Everything but the rows that are added up. `choices` has the shape `[tokens, top_k]`.
Combination check_weights_and_out(Checker& check, const TensorView& topk, int64_t hidden,
                                  const TensorView& topk_weights,
                                  const std::optional<TensorView>& residual,
                                  const TensorView& out) {
  check.tensor("topk_weights", topk_weights, kPlainTypes);
  check.shape("topk_weights", topk_weights, topk);
  if (residual) {
    check.tensor("residual", *residual, kPlainTypes);
    check.shape("residual", *residual, matrix_shape(topk.size(0), hidden));
  }
  check.tensor("out", out, kPlainTypes);
  check.shape("out", out, matrix_shape(topk.size(0), hidden));
  check.writable("out", out);
  check.apart("out", out, "topk_weights", topk_weights);
  // A thread reads its own elements before it writes them.
  if (residual && !are_same_elements(*residual, out))
    check.apart("out", out, "residual", *residual);
  return {.tokens = static_cast<int>(topk.size(0)),
          .top_k = static_cast<int>(topk.size(1)),
          .hidden = static_cast<int>(hidden),
          .weights = as_matrix(topk_weights),
          .residual = residual ? as_matrix(*residual) : Matrix{},
          .output = as_matrix(out)};
}

int* check_contiguous_ints(Checker& check, std::string_view name, const TensorView& tensor,
                           int rank, std::string_view layout) {
  check.tensor(name, tensor, {DType::kInt32});
  check.rank(name, tensor, rank, rank, layout);
  const Matrix matrix = as_matrix(tensor);
  const bool has_rows = rank == 2 && tensor.size(0) > 1;
  if (!is_empty(tensor) &&
      (matrix.col_stride != 1 || (has_rows && matrix.row_stride != tensor.size(1)))) {
    check.fail(name, " is not contiguous; make it so");
  }
  return static_cast<int*>(tensor.data);
}

void take_offsets_and_rows(Checker& check, const TensorView& offsets, const TensorView& rows,
                           const TensorView& topk_ids, Sorting& sorting) {
  sorting.offsets = check_contiguous_ints(check, "offsets", offsets, 1, "[experts]");
  sorting.topk.experts = check.group_count("offsets", offsets.size(0));
  sorting.rows = check_contiguous_ints(check, "rows", rows, 2, "[tokens, top_k]");
  check.shape("rows", rows, topk_ids);
}

/// One of the layer's two products, over a row for each choice.
Product check_experts(Checker& check, OperandNames names, const Operand& weights,
                      std::string_view bias_name, const std::optional<TensorView>& bias,
                      const TopkIds& topk, const Gate* gate) {
  Product product{.problem = {.m = topk.count(), .k = static_cast<int>(weights.data.size(2))},
                  .device = check.device()};
  Problem& problem = product.problem;
  if (gate != nullptr) {
    product.activation = take_activated_weights(check, names, weights, *gate, problem);
  } else {
    take_weights(check, names, weights, problem);
  }
  if (bias) problem.output.bias = check_bias(check, bias_name, *bias, names.data, weights.data);
  problem.tokens.dtype = DType::kFloat8E4M3;
  product.groups = {Grouping::kOffsets, topk.experts, problem.extent()};
  if (topk.map_size > 0) product.expected_rows = ceil_div(problem.m, topk.map_size);
  validate_tile_count(check, (topk.experts + most_tiles(problem.m, 1)) * most_tiles(1, problem.n));
  return product;
}

}  // namespace

Sorting validate_sort(const TensorView& topk_ids, const SortedChoices& out,
                      const SortOptions& options) {
  Checker check("moe_sort");
  check.tensor("topk_ids", topk_ids, {DType::kInt32, DType::kInt64});
  check.rank("topk_ids", topk_ids, 2, 2, "[tokens, top_k]");
  Sorting job{check_choices(check, topk_ids, /*hidden=*/0, /*experts=*/0, options.expert_map)};
  take_offsets_and_rows(check, out.offsets, out.rows, topk_ids, job);
  job.tokens = check_contiguous_ints(check, "tokens", out.tokens, 1, "[tokens * top_k]");
  check.shape("tokens", out.tokens, {.rank = 1, .shape = {job.topk.count()}});
  check.all_apart({{"offsets", &out.offsets}, {"rows", &out.rows}, {"tokens", &out.tokens}},
                  {{"topk_ids", &topk_ids}, {"expert_map", address_of(options.expert_map)}});
  return job;
}

TokenRouting validate_route(const Operand& x, const TensorView& topk_ids, const RoutedTokens& out,
                            const RouteOptions& options) {
  Checker check("moe_route");
  TokenRouting job = check_tokens_and_choices(check, x, topk_ids, /*experts=*/0, options);
  job.zero_unused = options.zero_unused;
  take_offsets_and_rows(check, out.offsets, out.rows, topk_ids, job.sorting);
  job.output = check_per_row_output(check, {"tokens", "tokens' scales"}, out.tokens,
                                    matrix_shape(job.sorting.topk.count(), job.hidden));
  check.all_apart({{"tokens", &out.tokens.data},
                   {"tokens' scales", &*out.tokens.scales},
                   {"offsets", &out.offsets},
                   {"rows", &out.rows}},
                  {{"x", &x.data},
                   {"x's scales", address_of(x.scales)},
                   {"topk_ids", &topk_ids},
                   {"expert_map", address_of(options.expert_map)}});
  return job;
}

Combination validate_combine(const TensorView& y, const TensorView& rows,
                             const TensorView& topk_weights,
                             const std::optional<TensorView>& residual, const TensorView& out) {
  Checker check("moe_combine");
  check.tensor("y", y, kPlainTypes);
  check.rank("y", y, 2, 2, "[rows, hidden]");
  check.tensor("rows", rows, {DType::kInt32});
  check.rank("rows", rows, 2, 2, "[tokens, top_k]");
  check_choice_count(check, "rows", rows, y.size(1));
  const int* const row_numbers = check_contiguous_ints(check, "rows", rows, 2, "[tokens, top_k]");
  Combination job = check_weights_and_out(check, rows, y.size(1), topk_weights, residual, out);
  check.all_apart({{"out", &out}}, {{"y", &y}, {"rows", &rows}});
  job.input = as_matrix(y);
  job.input_rows = static_cast<int>(y.size(0));
  job.rows = row_numbers;
  return job;
}

ExpertLayer validate_moe(const Operand& x, const Operand& w_gate_up, const Operand& w_down,
                         const TensorView& topk_ids, const TensorView& topk_weights,
                         const TensorView& out, const MoeOptions& options) {
  Checker check("moe");
  validate_execution(check, options);
  const TensorView& first = w_gate_up.data;
  const TensorView& second = w_down.data;
  check.tensor("w_gate_up", first, {DType::kFloat8E4M3});
  check.tensor("w_down", second, {DType::kFloat8E4M3});
  check.rank("w_gate_up", first, 3, 3, "[experts, 2 * intermediate, hidden]");
  const int experts = check.group_count("w_gate_up", first.size(0));

  const TokenRouting routing = check_tokens_and_choices(check, x, topk_ids, experts, options);
  if (first.size(2) != routing.hidden) {
    check.fail("w_gate_up has shape ", ShapeOf{first}, " but x has shape ", ShapeOf{x.data},
               "; w_gate_up must be [experts, 2 * intermediate, ", routing.hidden, "]",
               first.size(1) == routing.hidden ? " (is it transposed?)" : "");
  }
  const TopkIds& topk = routing.sorting.topk;
  Product gate_up = check_experts(check, {"w_gate_up", "w_gate_up's scales"}, w_gate_up,
                                  "gate_up_bias", options.gate_up_bias, topk, &options.gate);
  gate_up.activation.rule = routing.rule;
  check.shape("w_down", second, {.rank = 3, .shape = {experts, routing.hidden, gate_up.problem.n}});
  const Product down = check_experts(check, {"w_down", "w_down's scales"}, w_down, "down_bias",
                                     options.down_bias, topk, nullptr);
  const Combination combination =
      check_weights_and_out(check, topk_ids, routing.hidden, topk_weights, options.residual, out);
  // The first product has ended by the time that `out` is written, so `x` may share its memory.
  check.all_apart({{"out", &out}}, {{"w_gate_up", &first},
                                    {"w_gate_up's scales", address_of(w_gate_up.scales)},
                                    {"w_down", &second},
                                    {"w_down's scales", address_of(w_down.scales)},
                                    {"gate_up_bias", address_of(options.gate_up_bias)},
                                    {"down_bias", address_of(options.down_bias)},
                                    {"topk_ids", &topk_ids},
                                    {"expert_map", address_of(options.expert_map)}});
  return {routing, gate_up, down, combination};
}

}  // namespace octile::detail
