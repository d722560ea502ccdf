// The operations of python/octile/_ops/fused.py.
#include "octile/fused.h"

#include "ffi/options.h"

namespace octile::detail {
namespace {

/// Comes last.
FusedOptions read_options(Arguments& args) {
  FusedOptions options;
  read_scale_rule(args, options);
  args.finish(options);
  return options;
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

}  // namespace octile::detail
