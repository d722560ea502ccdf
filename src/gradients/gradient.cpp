// quantize_gradient, and the checks that gate_backward shares with it.
#include "gradients/gradient.h"

#include "check/views.h"
#include "core/lanes.h"
#include "gradients/column_sums.h"

namespace octile {
namespace detail {
namespace {

Gradient validate(Checker& check, const TensorView& grad, const QuantizedGradient& out,
                  const GradientOptions& options) {
  check.tensor("grad", grad, kPlainTypes);
  check.rank("grad", grad, 2, 2, "[R, N]");
  const Gradient job = check_gradient(check, grad, out, options);
  check.all_apart({data_of(kDirect, out.direct),
                   scales_of(kDirect, out.direct),
                   data_of(kTransposed, out.transposed),
                   scales_of(kTransposed, out.transposed),
                   {kColumnSums, address_of(out.column_sums)}},
                  {{"grad", &grad}, {"offsets", address_of(options.offsets)}});
  return job;
}

}  // namespace

size_t Gradient::scratch_bytes() const {
  if (column_sums.data == nullptr) return 0;
  return sizeof(float) * ceil_div(quantization.transposed_cols, kBlock) *
         quantization.groups.extent.cols;
}

void Gradient::take_scratch(const Checker& check, std::span<std::byte> scratch) {
  const size_t bytes = scratch_bytes();
  if (bytes == 0) return;
  void* memory = scratch.data();
  if (scratch.size() < bytes || memory == nullptr ||
      reinterpret_cast<uintptr_t>(memory) % alignof(float) != 0) {
    check.fail("scratch has ", scratch.size(), " bytes at ", memory, "; it needs ", bytes,
               " bytes on the tensors' device, aligned for floats");
  }
  quantization.block_sums = {memory, 0, quantization.groups.extent.cols, 1};
}

Quantization check_layout(Checker& check, const TensorView& x, const GradientOptions& options) {
  const int rows = static_cast<int>(x.size(0));
  Quantization job{.input = as_matrix(x),
                   .groups = {.extent = {rows, static_cast<int>(x.size(1))}},
                   .transposed_cols = rows,
                   .rule = check_scale_rule(check, options.amax_floor, options.power_of_two)};
  if (options.offsets) {
    take_offsets(check, *options.offsets, job);
    job.groups.zero_unused = options.zero_unused;
  }
  grid_for(check, job.blocks());
  return job;
}

QuantizedMatrix check_transposed(Checker& check, OperandNames names, const Operand& out,
                                 const Quantization& job) {
  const TensorView shape{.rank = 2, .shape = {job.groups.extent.cols, job.transposed_cols}};
  return check_per_row_output(check, names, out, shape);
}

Gradient check_gradient(Checker& check, const TensorView& x, const QuantizedGradient& out,
                        const GradientOptions& options) {
  Quantization job = check_layout(check, x, options);
  if (out.direct) job.direct = check_per_row_output(check, kDirect, *out.direct, x);
  if (out.transposed) job.transposed = check_transposed(check, kTransposed, *out.transposed, job);
  if (!out.column_sums) return {job};
  check.tensor(kColumnSums, *out.column_sums, kPlainTypes);
  check.shape(kColumnSums, *out.column_sums,
              options.offsets ? TensorView{.rank = 2, .shape = {job.groups.count, x.size(1)}}
                              : TensorView{.rank = 1, .shape = {x.size(1)}});
  check.writable(kColumnSums, *out.column_sums);
  return {job, as_matrix(*out.column_sums)};
}

void finish_column_sums(const Gradient& job, Device device, const LaunchOptions& options) {
  if (job.column_sums.data == nullptr) return;
  const ColumnSums sums{job.quantization.groups, job.quantization.block_sums, job.column_sums};
  if (device.is_cuda()) return launch(Gpu(device.index), sums, options);
  for (int col = 0; col < sums.groups.extent.cols; ++col) sums.write_column<SingleLane>(col, 0);
}

}  // namespace detail

size_t quantize_gradient_scratch_bytes(const TensorView& grad, const QuantizedGradient& out,
                                       const GradientOptions& options) {
  detail::Checker check("quantize_gradient");
  return detail::validate(check, grad, out, options).scratch_bytes();
}

void quantize_gradient(const TensorView& grad, const QuantizedGradient& out,
                       const GradientOptions& options) {
  using namespace detail;
  Checker check("quantize_gradient");
  Gradient job = validate(check, grad, out, options);
  job.take_scratch(check, options.scratch);
  if (job.quantization.has_outputs()) run(check, job.quantization, grad.device, options);
  finish_column_sums(job, grad.device, options);
}

}  // namespace octile
