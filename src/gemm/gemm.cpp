// gemm, grouped_gemm and grouped_wgrad: check, plan, and hand over to a back end.
#include "gemm/gemm.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "gemm/cpu/gemm.h"
#include "gemm/plan/quantizing.h"
#include "gemm/select_plan.h"
#include "gemm/sm90/launch.h"
#include "octile/quantize.h"
#include "quantize/quantization.h"

namespace octile {
namespace detail {

namespace {

/// Points unquantized tokens at room for their quantized copy, and returns the job that makes it.
Quantization quantize_tokens_into(Product& product, Scratch& scratch) {
  Problem& problem = product.problem;
  const int rows = problem.stored_tokens();
  const bool has_counts = product.groups.grouping == Grouping::kCounts;
  Quantization job{
      .input = problem.tokens,
      .groups = has_counts ? product.groups : Groups{},
      .matrices = has_counts || problem.tokens.group_stride != 0 ? product.groups.count : 1,
      .transposed_cols = rows,
      .rule = *std::exchange(product.token_rule, std::nullopt)};
  job.groups.extent = {rows, problem.k};
  job.groups.zero_unused = false;
  const auto take = [&](int64_t cols, DType dtype) {
    const int64_t size = rows * cols;
    return Matrix{scratch.take(job.matrices * size * element_bytes(dtype)),
                  job.matrices > 1 ? size : 0, cols, 1, dtype};
  };
  problem.tokens = take(round_up(problem.k, kBlock), DType::kFloat8E4M3);
  problem.token_scales = {take(ceil_div(problem.k, kBlock), DType::kFloat32)};
  job.direct = {problem.tokens, problem.token_scales};
  return job;
}

void run_quantized(const Product& product, const Scratch& scratch,
                   const ExecutionOptions& options) {
  if (!product.device.is_cuda()) {
    const PlanRequest request = request_for(product, kNominalHardware, options);
    const Plan plan = select_plan(request).plan;
    Product planned = product;
    planned.groups = scheduled(product.groups, request, plan);
    return cpu::run(planned, plan);
  }
  const Gpu gpu(product.device.index);
  const PlanRequest request = request_for(product, gpu.hardware(options.stream), options);
  launch(gpu, product, request, select_plan(request), scratch, options);
}

/// The plan is the one for quantized tokens, so that the bits are too.
void quantize_and_run(Product product, Scratch scratch, const ExecutionOptions& options) {
  const Quantization job = quantize_tokens_into(product, scratch);
  if (!product.device.is_cuda()) {
    run(Checker("gemm"), job, product.device, options);
    return run_quantized(product, scratch, options);
  }
  const Gpu gpu(product.device.index);
  const PlanRequest request = request_for(product, gpu.hardware(options.stream), options);
  const SelectedPlan selected = select_plan(request);
  const TokenRows tokens{job.input, product.problem.k, job.rule};
  const std::optional<Plan> fused =
      tokens.can_be_quantized_in_kernel() ? quantizing_plan(selected.plan, request) : std::nullopt;
  if (fused) {
    plan_probe().last_selected = {*fused};
    return launch(gpu, product, request, {*fused}, scratch, options, tokens);
  }
  run(Checker("gemm"), job, product.device, options);
  // The quantizer lets the product start only once all earlier kernels have ended.
  ExecutionOptions behind_quantizer = options;
  behind_quantizer.constant_weights |= job.blocks().count() > 0;
  launch(gpu, product, request, selected, scratch, behind_quantizer);
}

size_t quantized_tokens_bytes(Product& product) {
  Scratch sizer;
  quantize_tokens_into(product, sizer);
  return sizer.used();
}

/// Calls `run` with scratch that has room for the quantized tokens. A CPU's caller brings none.
void with_room_for_tokens(Product product, const Scratch& scratch, auto run) {
  if (product.device.is_cuda()) return run(scratch);
  std::vector<std::byte> memory(quantized_tokens_bytes(product));
  run(Scratch(memory.data()));
}

/// For sizing and placing a copy of the tokens.
Product as_one_matrix(const DenseProduct& dense) {
  Product whole = dense.first;
  whole.problem.m *= static_cast<int>(std::exchange(whole.groups.count, 1) * dense.count());
  return whole;
}

/// A matrix's rows, divided up as those of `like` are.
TensorView with_leading_shape(const Matrix& matrix, int64_t cols, TensorView like) {
  like.data = matrix.data;
  like.dtype = matrix.dtype;
  like.shape[like.rank - 1] = cols;
  like.strides[like.rank - 1] = 1;
  int64_t stride = matrix.row_stride;
  for (int axis = like.rank - 2; axis >= 0; --axis) {
    like.strides[axis] = std::exchange(stride, stride * like.size(axis));
  }
  return like;
}

/// `quantize` would gather the rows into one matrix, whose plan may sum in another order than the
/// plan for their pieces.
void gather_and_run(const DenseProduct& dense, TokenTensors tensors, Scratch scratch,
                    const ExecutionOptions& options) {
  DenseProduct gathered{as_one_matrix(dense)};
  const Quantization job = quantize_tokens_into(gathered.first, scratch);
  const int k = gathered.first.problem.k;
  const TensorView rows =
      std::exchange(tensors.a, with_leading_shape(job.direct.data, k, tensors.a));
  const TensorView scales =
      with_leading_shape(job.direct.scales.values, ceil_div(k, kBlock), tensors.a);
  quantize(rows, {tensors.a, scales}, {options, job.rule.amax_floor, job.rule.power_of_two});
  gathered.merge_axes(tensors, scales, /*keep_rows=*/false);
  for (int64_t i = 0; i < gathered.count(); ++i) run_quantized(gathered[i], scratch, options);
}

}  // namespace

size_t scratch_bytes(const Product& product) {
  if (!product.device.is_cuda() || product.is_empty()) return 0;
  if (!product.token_rule) return setup_bytes(product);
  Product quantized = product;
  const size_t token_bytes = quantized_tokens_bytes(quantized);
  return token_bytes + setup_bytes(quantized);
}

size_t scratch_bytes(const DenseProduct& dense) {
  if (!dense.axes) return scratch_bytes(dense.first);
  if (dense.scattered) return scratch_bytes(as_one_matrix(dense));
  size_t most = 0;
  for (int64_t i = 0; i < dense.count(); ++i) most = std::max(most, scratch_bytes(dense[i]));
  return most;
}

void run(const Product& product, const Scratch& scratch, const ExecutionOptions& options) {
  if (product.is_empty()) return;
  if (!product.token_rule) return run_quantized(product, scratch, options);
  with_room_for_tokens(product, scratch,
                       [&](const Scratch& room) { quantize_and_run(product, room, options); });
}

void run(const DenseProduct& dense, const Scratch& scratch, const ExecutionOptions& options) {
  if (!dense.axes) return run(dense.first, scratch, options);
  if (dense.scattered) {
    return with_room_for_tokens(as_one_matrix(dense), scratch, [&](const Scratch& room) {
      gather_and_run(dense, *dense.scattered, room, options);
    });
  }
  for (int64_t i = 0; i < dense.count(); ++i) run(dense[i], scratch, options);
}

}  // namespace detail

void gemm(const Operand& a, const Operand& b, const TensorView& out, const GemmOptions& options) {
  detail::run_in_given_scratch("gemm", detail::validate_gemm(a, b, out, options), options);
}

size_t gemm_scratch_bytes(const Operand& a, const Operand& b, const TensorView& out,
                          const GemmOptions& options) {
  return detail::scratch_bytes(detail::validate_gemm(a, b, out, options));
}

void grouped_gemm(const Operand& a, const Operand& b, const Routing& routing, const TensorView& out,
                  const GemmOptions& options) {
  detail::run_in_given_scratch("grouped_gemm",
                               detail::validate_grouped_gemm(a, b, routing, out, options), options);
}

size_t grouped_gemm_scratch_bytes(const Operand& a, const Operand& b, const Routing& routing,
                                  const TensorView& out, const GemmOptions& options) {
  return detail::scratch_bytes(detail::validate_grouped_gemm(a, b, routing, out, options));
}

void grouped_wgrad(const Operand& a, const Operand& b, const TensorView& offsets,
                   const TensorView& out, const GemmOptions& options) {
  detail::run_in_given_scratch(
      "grouped_wgrad", detail::validate_grouped_wgrad(a, b, offsets, out, options), options);
}

size_t grouped_wgrad_scratch_bytes(const Operand& a, const Operand& b, const TensorView& offsets,
                                   const TensorView& out, const GemmOptions& options) {
  return detail::scratch_bytes(detail::validate_grouped_wgrad(a, b, offsets, out, options));
}

}  // namespace octile
