// gemm, grouped_gemm and grouped_wgrad: check, plan, and hand over to a back end.
#include "gemm/gemm.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "gemm/cpu/gemm.h"
#include "gemm/plan/quantizing.h"
#include "gemm/select_plan.h"
#include "gemm/sm90/launch.h"
#include "quantize/quantization.h"

namespace octile {
namespace detail {

namespace {

/// Points unquantized tokens at room for their quantized copy, and returns the job that makes it.
Quantization quantize_tokens_into(Product& product, Scratch& scratch) {
  Problem& problem = product.problem;
  const bool has_counts = product.groups.grouping == Grouping::kCounts;
  Quantization job{
      .input = problem.tokens,
      .groups = has_counts ? product.groups : Groups{},
      .matrices = has_counts || problem.tokens.group_stride != 0 ? product.groups.count : 1,
      .transposed_cols = problem.m,
      .rule = *std::exchange(product.token_rule, std::nullopt)};
  job.groups.extent = {problem.m, problem.k};
  job.groups.zero_unused = false;
  const auto take = [&](int64_t cols, DType dtype) {
    const int64_t size = problem.m * cols;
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
    return cpu::run(product, select_plan(request).plan, request.sorts_groups());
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
  const PlainTokens tokens{job.input, product.problem.k, job.rule};
  const std::optional<Plan> fused =
      tokens.can_be_quantized_in_kernel() ? quantizing_plan(selected.plan, request) : std::nullopt;
  if (fused) {
    plan_probe().last_selected = {*fused};
    return launch(gpu, product, request, {*fused}, scratch, options, tokens);
  }
  run(Checker("gemm"), job, product.device, options);
  // The quantizer lets the product start only once all earlier kernels have ended.
  ExecutionOptions behind_quantizer = options;
  behind_quantizer.constant_weights |= product.problem.k > 0;
  launch(gpu, product, request, selected, scratch, behind_quantizer);
}

}  // namespace

size_t scratch_bytes(const Product& product) {
  if (!product.device.is_cuda() || product.is_empty()) return 0;
  if (!product.token_rule) return setup_bytes(product);
  Product quantized = product;
  Scratch sizer;
  quantize_tokens_into(quantized, sizer);
  return sizer.used() + setup_bytes(quantized);
}

size_t scratch_bytes(const DenseProduct& dense) {
  if (!dense.axes) return scratch_bytes(dense.first);
  size_t most = 0;
  for (int64_t i = 0; i < dense.count(); ++i) most = std::max(most, scratch_bytes(dense[i]));
  return most;
}

void run(const Product& product, const Scratch& scratch, const ExecutionOptions& options) {
  if (product.is_empty()) return;
  if (!product.token_rule) return run_quantized(product, scratch, options);
  if (product.device.is_cuda()) return quantize_and_run(product, scratch, options);
  Product quantized = product;
  Scratch sizer;
  quantize_tokens_into(quantized, sizer);
  std::vector<std::byte> memory(sizer.used());
  quantize_and_run(product, Scratch(memory.data()), options);
}

void run(const DenseProduct& dense, const Scratch& scratch, const ExecutionOptions& options) {
  if (!dense.axes) return run(dense.first, scratch, options);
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
