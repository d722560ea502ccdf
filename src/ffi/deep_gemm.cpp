// The operations of python/octile/compat/deep_gemm/_operations.py. They put DeepGEMM's operands in
// Octile's order, and hold their scales to its recipes.
#include <algorithm>

#include "ffi/options.h"
#include "gemm/gemm.h"
#include "runtime/gpu.h"

namespace octile::detail {
namespace {

/// What Python has to do before it calls again. _operations.py has the same numbers.
enum Request : int8_t { kCopyC = -1, kFlattenData = -2 };

Reply asking_for(Request request) { return {{.type_index = kTVMFFIInt, .v_int64 = request}}; }

/// Where a tensor has its matrices' rows and columns, counted from the end.
struct Axes {
  int rows = -2;
  int cols = -1;
};

constexpr Axes kTransposed{-1, -2};

/// The columns of `a` and `b` are K.
struct Arrangement {
  Axes a;
  Axes b;
  Axes d;
  bool is_einsum = false;
};

/// In the order of LAYOUTS in _operations.py.
constexpr std::array<Arrangement, 7> kLayouts{{
    {},                                       // nt
    {{}, kTransposed},                        // nn
    {kTransposed, kTransposed},               // tn
    {kTransposed},                            // tt
    {{-3, -1}, {}, {-3, -1}, true},           // bhr,hdr->bhd
    {{-3, -1}, kTransposed, {-3, -1}, true},  // bhd,hdr->bhr
    {{-1, -3}, {-1, -3}, {}, true},           // bhd,bhr->hdr
}};

const Arrangement& read_layout(Arguments& args) { return kLayouts.at(args.get<int>("layout")); }

void check_rank(const Checker& check, const Arrangement& layout, std::string_view name,
                const TensorView& tensor) {
  check.rank(name, tensor, layout.is_einsum ? 3 : 2, layout.is_einsum ? 3 : kMaxRank,
             layout.is_einsum ? "three-dimensional" : "a matrix");
}

void move_to_end(TensorView& tensor, Axes axes) {
  const auto swap = [&](int first, int second) {
    std::swap(tensor.shape[tensor.rank + first], tensor.shape[tensor.rank + second]);
    std::swap(tensor.strides[tensor.rank + first], tensor.strides[tensor.rank + second]);
  };
  swap(axes.cols, -1);
  swap(axes.rows == -1 ? axes.cols : axes.rows, -2);
}

/// An operand as the caller passed it.
struct Passed {
  std::string_view name;
  TensorView data;
  TensorView scales;
  Axes axes;

  [[nodiscard]] TensorView scales_shape(int block_rows) const {
    TensorView shape = data;
    shape.shape[data.rank + axes.rows] = ceil_div(data.size(axes.rows), block_rows);
    shape.shape[data.rank + axes.cols] = ceil_div(data.size(axes.cols), kBlock);
    return shape;
  }

  [[nodiscard]] Operand in_order(bool with_scales = true) const {
    Operand operand{data};
    move_to_end(operand.data, axes);
    if (with_scales) move_to_end(operand.scales.emplace(scales), axes);
    return operand;
  }
};

Passed read_operand(Arguments& args, Name field, std::string_view name, Axes axes) {
  const Name scales = field.part(".scales");
  if (!args.has(scales)) {
    args.checker().fail<WrongType>(name, " has no scales; it must be a (data, scales) pair");
  }
  return {name, args.tensor(field), args.tensor(scales), axes};
}

/// The library would broadcast scales, which DeepGEMM never does. `block_rows` is 0 without a
/// recipe: the shape then decides.
Operand apply_recipe(const Checker& check, const Passed& operand, int block_rows,
                     bool has_nothing_to_sum) {
  const auto fits = [&](int rows) {
    return same_shape(operand.scales, operand.scales_shape(rows));
  };
  if (fits(block_rows == 0 ? 1 : block_rows)) return operand.in_order();
  const bool fits_blocks = block_rows == 0 && fits(kBlock);
  // For `a` DeepGEMM assumes 1x128 blocks, and these could be its scales cut down to one row.
  const bool is_doubtful = operand.name == "a" && operand.data.size(operand.axes.rows) <= kBlock;
  if (fits_blocks && !is_doubtful) return operand.in_order();
  // DeepGEMM does not look at the scales of an empty product.
  if (has_nothing_to_sum) return operand.in_order(/*with_scales=*/false);

  const auto fail = [&](int rows, const auto&... way_out) {
    check.fail(operand.name, "'s scales has shape ", ShapeOf{operand.scales}, " but ", operand.name,
               " has shape ", ShapeOf{operand.data}, ", for which ", rows, "x128 blocks need ",
               ShapeOf{operand.scales_shape(rows)}, way_out...);
  };
  if (block_rows != 0) fail(block_rows, "; pass the recipe that it was quantized with");
  if (fits_blocks) fail(1, "; if its blocks are 128x128, say so in the recipe");
  fail(1, " and 128x128 blocks ", ShapeOf{operand.scales_shape(kBlock)},
       "; quantize it in one of these");
  return {};
}

struct Operands {
  Operand a;
  Operand b;
};

Operands read_operands(Arguments& args, const Arrangement& layout) {
  const Checker check = args.checker();
  const Passed a = read_operand(args, "a", "a", layout.a);
  const Passed b = read_operand(args, "b", "b", layout.b);
  check_rank(check, layout, "a", a.data);
  check_rank(check, layout, "b", b.data);
  const bool has_nothing_to_sum = is_empty(a.data) || is_empty(b.data);
  return {apply_recipe(check, a, args.get<int>("a_block_rows"), has_nothing_to_sum),
          apply_recipe(check, b, args.get<int>("b_block_rows"), has_nothing_to_sum)};
}

/// Whether `c` is somewhere other than in `d`. It comes before the operands, whose device counts.
bool needs_copy_of_c(Arguments& args, const TensorView& d) {
  if (!args.has("c")) return false;
  const Checker check = args.checker();
  const TensorView c = args.tensor("c");
  if (!same_shape(c, d)) {
    check.fail("c has shape ", ShapeOf{c}, " but d has shape ", ShapeOf{d}, "; they must match");
  }
  if (c.data == d.data && c.dtype == d.dtype && c.strides == d.strides) return false;
  check.apart("d", d, "c", c);
  return true;
}

struct Options : GemmOptions {
  int alignment = 1;
  bool compile_mode = false;
  bool needs_copy = false;
};

/// Comes last. _settings.py packs the settings.
Options read_options(Arguments& args, bool needs_copy = false) {
  const auto settings = args.get<int64_t>("settings");
  Options options{{}, static_cast<int>(settings >> 19), (settings & 4) != 0, needs_copy};
  options.pdl = (settings & 1) != 0;
  options.batch_invariant = (settings & 2) != 0;
  options.num_sms = static_cast<uint16_t>(settings >> 3);
  read_output_options(args, options);
  options.out_scale = args.get<float>("alpha", 1.0F);
  finish_execution(args, options);
  return options;
}

template <class Job>
Reply finish(const Arguments& args, const Job& job, const Options& options) {
  if (!options.needs_copy && !options.compile_mode) return run_with_scratch(args, job, options);
  if (args.device().is_cuda()) {
    const Gpu refuses_all_but_hopper(args.device().index);
  }
  return options.compile_mode ? Reply{} : asking_for(kCopyC);
}

/// Its tokens lie along K, so batch invariance would promise nothing, and rule out the best
/// kernels.
bool is_weight_gradient(const Problem& problem) {
  return problem.weight_scales.differ_within_block() && problem.output.accumulate &&
         problem.output.values.dtype == DType::kFloat32;
}

Reply run_grouped_over_m(Arguments& args, Routing routing, Name expected_rows) {
  const auto [a, b] = read_operands(args, read_layout(args));
  const TensorView d = args.result("out");
  routing.expected_rows = args.get_or(expected_rows, 0);
  const Options options = read_options(args);
  if (routing.kind != Routing::Kind::kCounts) routing.alignment = options.alignment;
  return finish(args, validate_grouped_gemm(a, b, routing, d, options), options);
}

/// The K of all the groups together.
struct TotalK {
  int64_t elements = 0;
  int64_t blocks = 0;
};

TotalK read_total_k(Arguments& args, int64_t groups) {
  const Checker check = args.checker();
  const int count = args.count("ks_cpu");
  if (count != groups) {
    check.fail("ks_cpu has ", count, " items but d has ", groups,
               " groups; give a length for each");
  }
  TotalK total;
  for (int group = 0; group < count; ++group) {
    args.select_item(group, count);
    const int64_t k = args.get<int>("ks_cpu");
    if (k < 0) check.fail("ks_cpu[", group, "] is ", k, "; it must not be negative");
    total.elements += k;
    total.blocks += ceil_div(k, kBlock);
  }
  args.select_whole();
  return total;
}

/// For data that are flat, or `[K, rows]`.
void check_grouped_over_k(Checker& check, const Passed& operand, int64_t rows, TotalK k,
                          bool is_flat) {
  const TensorView& data = operand.data;
  check.tensor(operand.name, data, {DType::kFloat8E4M3});
  TensorView scales{.rank = 2, .shape = {k.blocks, rows}};
  if (is_flat) {
    std::swap(scales.shape[0], scales.shape[1]);
    int64_t elements = 1;
    for (int axis = 0; axis < data.rank; ++axis) elements *= data.size(axis);
    if (rows == 0 ? elements != 0 : elements % rows != 0 || elements / rows != k.elements) {
      check.fail(operand.name, " has ", elements, " elements but d gives it ", rows,
                 " rows and ks_cpu adds up to ", k.elements, "; it must have their product");
    }
  } else {
    check.shape(operand.name, data, {.rank = 2, .shape = {k.elements, rows}});
  }
  if (!same_shape(operand.scales, scales)) {
    check.fail(operand.name, "'s scales has shape ", ShapeOf{operand.scales}, " but its groups' ",
               "1x128 blocks need ", ShapeOf{scales}, "; quantize each group along K");
  }
}

}  // namespace

OCTILE_OPERATION(fp8_gemm) {
  TensorView d = args.result("out");
  const bool needs_copy = needs_copy_of_c(args, d);
  const Arrangement& layout = read_layout(args);
  const auto [a, b] = read_operands(args, layout);
  check_rank(args.checker(), layout, "d", d);
  move_to_end(d, layout.d);
  Options options = read_options(args, needs_copy);
  const DenseProduct dense = validate_gemm(a, b, d, options);
  if (is_weight_gradient(dense.first.problem)) options.batch_invariant = false;
  return finish(args, dense, options);
}

OCTILE_OPERATION(fp8_gemm_contiguous) {
  const bool has_ends = args.get<bool>("use_psum_layout");
  // With m_indices, DeepGEMM writes the padding whatever it is told, and callers read it.
  const bool zero_padding = args.get<bool>("ensure_zero_padding") || !has_ends;
  const Routing routing{.kind = has_ends ? Routing::Kind::kOffsets : Routing::Kind::kIndices,
                        .values = args.tensor("grouped_layout"),
                        .zero_padding = zero_padding};
  return run_grouped_over_m(args, routing, "expected_m_for_psum_layout");
}

OCTILE_OPERATION(fp8_gemm_masked) {
  return run_grouped_over_m(args, {Routing::Kind::kCounts, args.tensor("masked_m")}, "expected_m");
}

OCTILE_OPERATION(fp8_gemm_k_grouped) {
  Checker check = args.checker();
  const TensorView d = args.result("out");
  check.rank("d", d, 3, 3, "[G, M, N]");
  const bool needs_copy = needs_copy_of_c(args, d);
  const bool is_flat = args.get<bool>("is_flat");
  const Passed a = read_operand(args, "a", "a", kTransposed);
  const Passed b = read_operand(args, "b", "b", kTransposed);
  const TensorView lengths = args.tensor("grouped_layout");
  const TotalK k = args.get<bool>("is_padded")
                       ? TotalK{a.data.size(0), ceil_div(a.data.size(0), kBlock)}
                       : read_total_k(args, d.size(0));
  check_grouped_over_k(check, a, d.size(1), k, is_flat);
  check_grouped_over_k(check, b, d.size(2), k, is_flat);
  // Only flat data may have groups that start between multiples of 128.
  const bool is_ragged = k.elements != k.blocks * kBlock && args.count("ks_cpu") > 0;
  if (is_flat ? a.data.rank != 1 || b.data.rank != 1 : is_ragged) return asking_for(kFlattenData);

  const auto in_order = [&](const Passed& operand) {
    return is_flat ? Operand{operand.data, operand.scales} : operand.in_order();
  };
  Options options = read_options(args, needs_copy);
  options.batch_invariant = false;  // as for any weight gradient
  const Product product = validate_grouped_wgrad(in_order(a), in_order(b), lengths, d, options,
                                                 /*offsets_are_lengths=*/true);
  return finish(args, product, options);
}

}  // namespace octile::detail
