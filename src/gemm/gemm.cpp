// gemm, grouped_gemm and grouped_wgrad: check, plan, and hand over to a back end.
#include "gemm/gemm.h"

#include <algorithm>

#include "gemm/cpu/gemm.h"
#include "gemm/select_plan.h"
#include "gemm/sm90/launch.h"

namespace octile {
namespace detail {

size_t scratch_bytes(const Product& product) {
  return product.device.is_cuda() && !product.is_empty() ? setup_bytes(product) : 0;
}

size_t scratch_bytes(const DenseProduct& dense) {
  if (!dense.axes) return scratch_bytes(dense.first);
  size_t most = 0;
  for (int64_t i = 0; i < dense.count(); ++i) most = std::max(most, scratch_bytes(dense[i]));
  return most;
}

void run(const Product& product, const Scratch& scratch, const ExecutionOptions& options) {
  if (product.is_empty()) return;
  if (!product.device.is_cuda()) {
    const PlanRequest request = request_for(product, kNominalHardware, options);
    return cpu::run(product, select_plan(request).plan, request.sorts_groups());
  }
  const Gpu gpu(product.device.index);
  const PlanRequest request = request_for(product, gpu.hardware(options.stream), options);
  launch(gpu, product, request, select_plan(request), scratch, options);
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
