#include "gemm/check/products.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "gemm/check/routing.h"
#include "gemm/check/weights.h"

namespace octile::detail {
namespace {

constexpr DTypes kOutputTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32,
                                 DType::kFloat8E4M3};

/// The most tiles that can lie one above another in an output, and the fewest rows that they have.
struct RowTiles {
  double count;
  int rows = kLeastTileRows;
};

/// For `matrices` outputs that share `rows` rows evenly.
RowTiles even_row_tiles(int64_t matrices, int64_t rows) {
  const auto count = static_cast<double>(matrices);
  return {matrices > 0 ? count * most_tiles(static_cast<double>(rows) / count, 1) : 0};
}

int64_t all_rows(const TensorView& tensor) {
  return std::reduce(tensor.shape.begin(), tensor.shape.begin() + tensor.rank - 1, int64_t{1},
                     std::multiplies{});
}

struct Fusing {};

/// What every product has in common. Each call first checks the ranks, which differ.
class ProblemBuilder {
 public:
  ProblemBuilder(Checker& check, const Operand& a, const Operand& b, const TensorView& out,
                 const OutputOptions& options, DTypes data_types = {DType::kFloat8E4M3})
      : check_(check), a_(a), b_(b), out_(out), options_(options) {
    check.tensor("a", a.data, data_types);
    check.tensor("b", b.data, {a.data.dtype});
  }

  /// For the products that also take an unquantized `a`, a gate and a residual.
  ProblemBuilder(Checker& check, const Operand& a, const Operand& b, const TensorView& out,
                 const GemmOptions& options, Fusing /*tag*/)
      : check_(check), a_(a), b_(b), out_(out), options_(options) {
    check.tensor("a", a.data, a.scales ? DTypes{DType::kFloat8E4M3} : kOutputTypes);
    check.tensor("b", b.data, {DType::kFloat8E4M3});
    if (a.data.dtype != DType::kFloat8E4M3)
      token_rule_ = check_scale_rule(check, options.a_amax_floor, options.a_power_of_two);
    take_gate(options);
    if (!options.residual) return;
    if (options.accumulate || options.quantized_out) {
      check.fail("got residual as well as ",
                 options.accumulate ? "accumulate" : "a quantized output", "; leave one out");
    }
    if (options.head_splits) check.fail("got residual as well as head_splits; leave one out");
    residual_ = &*options.residual;
  }

  /// `out_shape` is the output's shape in all but its last dimension.
  Problem build(TensorView out_shape, RowTiles row_tiles, bool is_grouped_over_k = false) {
    const TensorView& a = a_.data;
    const TensorView& b = b_.data;
    if (b.size(-1) != a.size(-1)) {
      check_.fail("b has K = ", b.size(-1), " but a has K = ", a.size(-1), "; b must be ",
                  b.rank == 3 ? "[G, N, K]" : "[N, K]",
                  b.size(-2) == a.size(-1) ? " (is it transposed?)" : "");
    }
    token_scales_ = check_scales(check_, {"a", "a's scales"}, a_);

    Problem problem{.m = a.rank > 1 ? static_cast<int>(a.size(-2)) : 1,
                    .k = static_cast<int>(a.size(-1)),
                    .tokens = as_matrix(a),
                    .token_scales = token_scales_.scales()};
    if (gate_ != nullptr) {
      activation_ = take_activated_weights(check_, {"b", "b's scales"}, b_, *gate_, problem);
    } else {
      take_weights(check_, {"b", "b's scales"}, b_, problem, is_grouped_over_k);
    }
    validate_tile_count(check_, row_tiles.count * most_tiles(1, problem.n), row_tiles.rows);
    check_.tensor("out", out_, kOutputTypes);
    out_shape.shape[out_shape.rank - 1] = take_head_splits(problem);
    check_.shape("out", out_, out_shape);
    check_.writable("out", out_);
    problem.output.values = as_matrix(out_);
    problem.output.accumulate = options_.accumulate;
    if (options_.bias) problem.output.bias = check_bias(check_, "bias", *options_.bias, "b", b);
    take_out_scale(problem.output);
    if (residual_ != nullptr) take_residual(*residual_, problem.output);
    if (quantized_out_ != nullptr) take_quantized_out(*quantized_out_);
    return problem;
  }

  [[nodiscard]] const ScalesView& token_scales() const { return token_scales_; }
  [[nodiscard]] const ActivationParams& activation() const { return activation_; }

  [[nodiscard]] std::optional<ScaleRule> token_rule() const { return token_rule_; }

 private:
  void take_gate(const GemmOptions& options) {
    if (options.quantized_out) quantized_out_ = &*options.quantized_out;
    if (options.quantized_out && (!options.gate || options.accumulate)) {
      check_.fail("a quantized output needs gate, and cannot accumulate; use quantize afterwards");
    }
    if (!options.gate) return;
    if (options.head_splits) check_.fail("got gate as well as head_splits; leave one out");
    gate_ = &*options.gate;
  }

  void take_residual(const TensorView& residual, Output& output) {
    check_.tensor("residual", residual, kPlainTypes);
    check_.shape("residual", residual, out_);
    output.residual = as_matrix(residual);
    // A thread reads its own elements before it writes them.
    if (!are_same_elements(residual, out_)) check_.apart("out", out_, "residual", residual);
  }

  /// Returns the output's width.
  int64_t take_head_splits(Problem& problem) const {
    if (!options_.head_splits) return problem.n;
    const auto [left, gap, right] = *options_.head_splits;
    const int64_t head_cols = int64_t{left} + right;
    if (left < 0 || gap < 0 || right < 0 || head_cols == 0 || head_cols >= kMaxExtent ||
        problem.n % head_cols != 0) {
      check_.fail("head_splits is (", left, ", ", gap, ", ", right, ") but N = ", problem.n,
                  "; none may be negative, and left + right must divide N");
    }
    problem.output.head_cols = static_cast<int>(head_cols);
    problem.output.head_left = left;
    problem.output.head_gap = gap;
    return problem.n + problem.n / head_cols * gap;
  }

  void take_quantized_out(const QuantizedOutput& out) {
    activation_.out_scales =
        check_per_row_output(check_, {"out", "out's scales"}, {out_, out.scales}, out_)
            .scales.values;
    activation_.rule = check_scale_rule(check_, out.amax_floor, out.power_of_two);
  }

  void take_out_scale(Output& output) {
    if (const auto* number = std::get_if<float>(&options_.out_scale)) {
      output.scale = *number;
      return;
    }
    const auto& scale = std::get<TensorView>(options_.out_scale);
    check_.tensor("out_scale", scale, {DType::kFloat32});
    if (!has_one_element(scale)) {
      check_.fail("out_scale has shape ", ShapeOf{scale}, "; it must have one element");
    }
    output.scale_address = static_cast<const float*>(scale.data);
  }

  Checker& check_;
  const Operand& a_;
  const Operand& b_;
  const TensorView& out_;
  const OutputOptions& options_;
  ScalesView token_scales_;
  const Gate* gate_ = nullptr;
  ActivationParams activation_;
  const QuantizedOutput* quantized_out_ = nullptr;
  const TensorView* residual_ = nullptr;
  std::optional<ScaleRule> token_rule_;
};

const TensorView* out_scales(const GemmOptions& options) {
  return options.quantized_out ? &options.quantized_out->scales : nullptr;
}

void check_out_apart_from_inputs(const Checker& check, const Operand& a, const Operand& b,
                                 const TensorView& out, const GemmOptions& options,
                                 std::initializer_list<Named> routing = {}) {
  const auto check_input = [&](std::string_view name, const TensorView& input) {
    check.apart("out", out, name, input);
    if (options.quantized_out) check.apart("out's scales", *out_scales(options), name, input);
  };
  for_each_input(a, b, options, check_input);
  for (const auto& [name, tensor] : routing) {
    if (tensor != nullptr) check_input(name, *tensor);
  }
}

/// A flat operand, with the shape that its scales say it has once its groups are padded.
Operand as_if_padded(const Checker& check, std::string_view name, Operand flat) {
  if (!flat.scales || flat.scales->rank != 2 || flat.scales->size(1) > kMaxExtent / kBlock) {
    check.fail(name, " is flat, so it needs scales of shape [rows, all the groups' blocks]");
  }
  const bool has_data = flat.data.size(0) > 0;
  if (has_data != !is_empty(*flat.scales) || flat.data.size(0) < 0) {
    check.fail(name, " has shape ", ShapeOf{flat.data}, " but its scales have shape ",
               ShapeOf{*flat.scales}, "; they must be [rows, all the groups' blocks]");
  }
  flat.data.rank = 2;
  flat.data.shape = {flat.scales->size(0), flat.scales->size(1) * kBlock};
  flat.data.strides = {};
  return flat;
}

int check_flat_k(const Checker& check, const TensorView& a, const TensorView& b,
                 const Problem& padded) {
  const int64_t k = a.size(0) / padded.m;
  if (k > padded.k || a.size(0) != k * padded.m || b.size(0) != k * padded.n) {
    check.fail("a and b have ", a.size(0), " and ", b.size(0),
               " elements, but their scales say M = ", padded.m, ", N = ", padded.n,
               " and K up to ", padded.k, "; they must have M * K and N * K");
  }
  return static_cast<int>(k);
}

void check_batches_match(const Checker& check, const TensorView& a, const TensorView& b) {
  if (a.rank != 3 || a.size(0) != b.size(0)) {
    check.fail("a has shape ", ShapeOf{a}, " but b has shape ", ShapeOf{b}, "; a must be [",
               b.size(0), ", M, K], a matrix for each of b's");
  }
}

}  // namespace

double most_tiles(double rows, double cols) {
  return std::ceil(rows / kLeastTileRows) * std::ceil(cols / 32);
}

bool can_gather_from(const Matrix& tokens, int64_t rows, int64_t k) {
  const int64_t pitch = std::max(tokens.row_stride, round_up(k, kBlock));  // in place, or copied
  return static_cast<double>(rows) * static_cast<double>(pitch) <= 0x1p35;
}

void validate_tile_count(const Checker& check, double tiles, int tile_rows) {
  if (tiles > kMaxExtent) {
    check.fail("the output could need ", tiles, " tiles of ", tile_rows, " x 32, and at most ",
               kMaxExtent, " are supported; split the call");
  }
}

void validate_execution(const Checker& check, const ExecutionOptions& options) {
  if (options.num_sms < 0) {
    check.fail("num_sms is ", options.num_sms, "; it must be positive, or left out to use all");
  }
}

void DenseProduct::merge_axes(const TokenTensors& tensors, const TensorView& token_scales,
                              bool keep_rows) {
  const auto given = [](const std::optional<TensorView>& view) { return view ? &*view : nullptr; };
  const LeadingAxes& merged =
      axes.emplace(LeadingAxes::Tensors{&tensors.out, &tensors.a, &token_scales,
                                        given(tensors.out_scales), given(tensors.residual)},
                   keep_rows);
  first.problem.m = merged.rows();
  first.groups.count = merged.groups();
  first.groups.extent = first.problem.extent();
  if (first.token_rule && merged.groups() > 1) scattered = tensors;
}

Product DenseProduct::operator[](int64_t index) const {
  Product product = first;
  Problem& problem = product.problem;
  if (axes) {
    axes->select(index, {&problem.output.values, &problem.tokens, &problem.token_scales.values,
                         &product.activation.out_scales, &problem.output.residual});
  }
  return product;
}

DenseProduct validate_gemm(const Operand& a, const Operand& b, const TensorView& out,
                           const GemmOptions& options) {
  Checker check("gemm");
  validate_execution(check, options);
  ProblemBuilder builder(check, a, b, out, options, Fusing{});
  check.rank("a", a.data, 1, kMaxRank, "[..., M, K]");
  check.rank("b", b.data, 2, 3, "[N, K] or [B, N, K]");
  if (b.data.rank == 3) check_batches_match(check, a.data, b.data);

  const RowTiles row_tiles =
      even_row_tiles(b.data.rank == 3 ? b.data.size(0) : 1, all_rows(a.data));
  DenseProduct dense{{.problem = builder.build(a.data, row_tiles),
                      .device = check.device(),
                      .activation = builder.activation(),
                      .token_rule = builder.token_rule()}};
  check_out_apart_from_inputs(check, a, b, out, options);
  Product& product = dense.first;
  if (is_empty(out)) {
    product.groups.count = 0;
  } else if (b.data.rank == 3) {
    product.groups.count = static_cast<int>(b.data.size(0));
  } else if (a.data.rank > 2) {
    const ScalesView& scales = builder.token_scales();
    TokenTensors tensors{.a = a.data, .out = out, .residual = options.residual};
    if (options.quantized_out) tensors.out_scales = options.quantized_out->scales;
    dense.merge_axes(tensors, scales.values, scales.row_shift != 0);
  }
  product.groups.extent = product.problem.extent();
  validate_tile_count(check,
                      product.groups.count * most_tiles(product.problem.m, product.problem.n));
  return dense;
}

Product validate_grouped_gemm(const Operand& a, const Operand& b, const Routing& routing,
                              const TensorView& out, const GemmOptions& options) {
  Checker check("grouped_gemm");
  validate_execution(check, options);
  ProblemBuilder builder(check, a, b, out, options, Fusing{});
  check.rank("b", b.data, 3, 3, "[G, N, K]");
  Groups groups{.count = check.group_count("b", b.data.size(0)),
                .alignment = routing.alignment,
                .zero_padding = routing.zero_padding};

  TensorView rows = a.data;  // as the product sees them
  if (routing.gather) {
    if (routing.kind == Routing::Kind::kCounts) {
      check.fail("got gather as well as counts; use offsets or indices");
    }
    check.rank("a", a.data, 2, 2, "[T, K] with gather");
    check.rank("gather", *routing.gather, 1, 1, "[M]");
    check.routing("gather", *routing.gather, routing.gather->size(0), "a row of a for each row");
    if (!can_gather_from(as_matrix(a.data), a.data.size(0), a.data.size(-1))) {
      check.fail("a has shape ", ShapeOf{a.data}, " and rows ", a.data.stride(0),
                 " elements apart; gather reaches 2^35 elements, so split the call");
    }
    rows.shape[0] = routing.gather->size(0);
  }
  RowTiles row_tiles{};
  if (routing.kind == Routing::Kind::kCounts) {
    check_batches_match(check, a.data, b.data);
    check.routing("counts", routing.values, groups.count, "the rows in use in each group");
    take_routing(groups, Grouping::kCounts, routing.values);
    row_tiles = even_row_tiles(groups.count, all_rows(a.data));
  } else if (routing.kind == Routing::Kind::kOffsets) {
    check.rank("a", a.data, 2, 2, "[M, K] with offsets");
    check.routing("offsets", routing.values, groups.count, "the end row of each group");
    take_routing(groups, Grouping::kOffsets, routing.values);
    row_tiles = {groups.count + most_tiles(static_cast<double>(rows.size(0)), 1)};
  } else {
    check.rank("a", a.data, 2, 2, "[M, K] with indices");
    check.routing("indices", routing.values, rows.size(0), "an expert id for each row");
    take_routing(groups, Grouping::kRuns, routing.values);
    row_tiles = {static_cast<double>(rows.size(0)), 1};  // if no two neighbours have the same id
  }
  constexpr int kMaxAlignment = 1 << 16;
  if (routing.alignment < 1 || routing.alignment > kMaxAlignment) {
    check.fail("alignment is ", routing.alignment, "; it must be 1 to ", kMaxAlignment);
  }
  if (routing.expected_rows < 0) {
    check.fail("expected_rows is ", routing.expected_rows, "; it must not be negative");
  }
  if ((routing.zero_padding || routing.zero_unused) && options.accumulate) {
    check.fail(routing.zero_padding ? "zero_padding" : "zero_unused",
               " would erase rows that accumulate keeps; leave one of them out");
  }
  if (options.residual) check.fail("residual is not supported here; use accumulate");
  if (routing.zero_padding && options.quantized_out) {
    check.fail(
        "got zero_padding for a quantized output, whose padding has no scales; leave it out");
  }

  Problem problem = builder.build(rows, row_tiles);
  check_out_apart_from_inputs(
      check, a, b, out, options,
      {{"the routing", &routing.values}, {"gather", address_of(routing.gather)}});
  if (routing.gather) {
    const Matrix indices = as_matrix(*routing.gather);
    problem.gather = {static_cast<const int*>(indices.data), indices.col_stride,
                      std::exchange(problem.m, static_cast<int>(rows.size(0)))};
  }
  groups.zero_unused = routing.zero_unused && !is_empty(out);
  if (groups.count == 0) problem.k = 0;  // there are no weights to describe
  groups.extent = problem.extent();
  return {problem,
          groups,
          check.device(),
          routing.expected_rows,
          std::nullopt,
          builder.activation(),
          builder.token_rule()};
}

Product validate_grouped_wgrad(const Operand& a, const Operand& b, const TensorView& offsets,
                               const TensorView& out, const GemmOptions& options,
                               bool offsets_are_lengths) {
  Checker check("grouped_wgrad");
  validate_execution(check, options);
  if (options.gate || options.quantized_out || options.residual) {
    check.fail("a weight gradient takes no ", options.residual ? "residual" : "gate",
               "; leave it out");
  }
  const bool is_flat = a.data.rank == 1 && b.data.rank == 1;
  const Operand padded_a = is_flat ? as_if_padded(check, "a", a) : a;
  const Operand padded_b = is_flat ? as_if_padded(check, "b", b) : b;
  ProblemBuilder builder(check, padded_a, padded_b, out, options);
  check.rank("a", padded_a.data, 2, 2, "[M, K], or flat if b is");
  check.rank("b", padded_b.data, 2, 2, "[N, K], or flat if a is");
  check.rank("offsets", offsets, 1, 1, "[G]");
  check.routing("offsets", offsets, offsets.size(0), "the end of each group");
  Groups groups{.count = check.group_count("offsets", offsets.size(0))};
  take_routing(groups, Grouping::kKOffsets, offsets);
  groups.holds_lengths = offsets_are_lengths;
  groups.skips_empty_sums = options.accumulate && !options.bias;

  const int64_t m = padded_a.data.size(0);
  const Problem problem = builder.build({.rank = 3, .shape = {groups.count, m}},
                                        even_row_tiles(groups.count, groups.count * m),
                                        /*is_grouped_over_k=*/true);
  check_out_apart_from_inputs(check, a, b, out, options, {{"offsets", &offsets}});
  if (problem.k % kBlock != 0 && !offsets_are_lengths) {
    check.fail("a and b have K = ", problem.k, ", so their groups are not padded to multiples of ",
               kBlock, "; make them with quantize_transposed(x, offsets=offsets)");
  }
  // Only on the CPU can offsets be read without waiting.
  if (!check.device().is_cuda() && !offsets_are_lengths)
    check_padded_groups_fit(check, offsets, problem.k);
  groups.extent = problem.extent();
  Product product{problem, groups, check.device()};
  if (is_flat && !product.is_empty()) {
    product.flat_k = check_flat_k(check, a.data, b.data, problem);
    product.problem.tokens = as_matrix(a.data);
    product.problem.weights = as_matrix(b.data);
  }
  return product;
}

Problem validate_list_problem(Checker& check, const Operand& a, const Operand& b,
                              const TensorView& out, const OutputOptions& options) {
  ProblemBuilder builder(check, a, b, out, options,
                         {DType::kFloat8E4M3, DType::kBFloat16, DType::kFloat16});
  check.rank("a", a.data, 2, 2, "[M, K]");
  check.rank("b", b.data, 2, 2, "[N, K]");
  if (a.data.dtype != DType::kFloat8E4M3 && (a.scales || b.scales)) {
    check.fail("the data are ", a.data.dtype, " and have scales; only float8_e4m3fn data may");
  }
  return builder.build(a.data, even_row_tiles(1, a.data.size(0)));
}

}  // namespace octile::detail
