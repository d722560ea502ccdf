// The operations of python/octile/_ops/fused.py and gradients.py.
#include "octile/fused.h"

#include "ffi/options.h"
#include "octile/gradients.h"

namespace octile::detail {
namespace {

/// Comes last.
FusedOptions read_options(Arguments& args) {
  FusedOptions options;
  read_scale_rule(args, options);
  args.finish(options);
  return options;
}

std::optional<TensorView> optional_result(Arguments& args, Name name) {
  if (args.results() == Results::kGiven && !args.has(name)) return std::nullopt;
  return args.result(name);
}

std::optional<Operand> optional_pair(Arguments& args, Name name) {
  if (!optional_result(args, name)) return std::nullopt;
  return args.quantized_result(name);
}

QuantizedGradient read_gradient(Arguments& args) {
  return {optional_pair(args, "out.direct"), optional_pair(args, "out.transposed"),
          optional_result(args, "out.column_sums")};
}

/// Comes last.
GradientOptions read_gradient_options(Arguments& args) {
  GradientOptions options{.zero_unused = args.results() == Results::kNew,
                          .scratch = args.scratch()};
  read_scale_rule(args, options);
  args.read("offsets", options.offsets);
  args.finish(options);
  return options;
}

/// Returns whether `options` now has that much.
bool find_scratch(const Arguments& args, size_t bytes, BorrowedScratch& borrowed,
                  GradientOptions& options) {
  if (bytes > options.scratch.size() && args.device().is_cuda()) {
    options.scratch = borrowed.borrow(args.device(), bytes);
  }
  return bytes <= options.scratch.size();
}

}  // namespace

OCTILE_OPERATION(rms_norm_quantize) {
  const TensorView x = args.tensor("x");
  const TensorView weight = args.tensor("weight");
  const auto eps = args.get<float>("eps");
  const Operand out = args.quantized_result("out");
  rms_norm_quantize(x, weight, eps, out, read_options(args));
  return {};
}

OCTILE_OPERATION(add_rms_norm_quantize) {
  const TensorView x = args.tensor("x");
  const TensorView residual = args.tensor("residual");
  const TensorView weight = args.tensor("weight");
  const auto eps = args.get<float>("eps");
  const Operand out = args.quantized_result("out");
  const TensorView sum = args.result("out.sum");
  add_rms_norm_quantize(x, residual, weight, eps, out, sum, read_options(args));
  return {};
}

OCTILE_OPERATION(gate_quantize) {
  const TensorView x = args.tensor("x");
  const Gate gate = read_gate(args);
  const Operand out = args.quantized_result("out");
  gate_quantize(x, gate, out, read_options(args));
  return {};
}

OCTILE_OPERATION(quantize_gradient) {
  const TensorView grad = args.tensor("grad");
  const QuantizedGradient out = read_gradient(args);
  GradientOptions options = read_gradient_options(args);
  const size_t needed = quantize_gradient_scratch_bytes(grad, out, options);
  BorrowedScratch borrowed;
  if (!find_scratch(args, needed, borrowed, options)) return Reply::lacks_scratch(needed);
  quantize_gradient(grad, out, options);
  return {};
}

OCTILE_OPERATION(gate_backward) {
  const GateInputs in{args.tensor("grad"), args.tensor("x"), read_gate(args),
                      args.get<std::optional<TensorView>>("row_weights")};
  const GateGradients out{read_gradient(args), optional_pair(args, "out.activation"),
                          optional_result(args, "out.dots")};
  GradientOptions options = read_gradient_options(args);
  const size_t needed = gate_backward_scratch_bytes(in, out, options);
  BorrowedScratch borrowed;
  if (!find_scratch(args, needed, borrowed, options)) return Reply::lacks_scratch(needed);
  gate_backward(in, out, options);
  return {};
}

}  // namespace octile::detail
