// gate_backward: check the arguments, and hand over to a back end.
#include "gradients/gate_backward.h"

#include "check/views.h"
#include "gradients/gradient.h"

namespace octile {
namespace detail {
namespace {

constexpr OperandNames kActivation{"out's activation", "out's activation's scales"};
constexpr std::string_view kDots = "out's dots";

CheckedGate check_inputs(Checker& check, const GateInputs& in) {
  check.tensor("grad", in.grad, {DType::kBFloat16, DType::kFloat32});
  check.rank("grad", in.grad, 2, 2, "[R, N]");
  if (in.grad.size(1) % kBlock != 0) {
    check.fail("grad has shape ", ShapeOf{in.grad}, "; its columns must be a multiple of 128, so ",
               "pad them, or differentiate the activation yourself and use quantize_gradient");
  }
  const CheckedGate gate = check_gate(check, in.gate);
  if (!Epilogues::with(gate.epilogue, []<class Epilogue>(Epilogue /*epilogue*/) {
        return Differentiable<Epilogue>;
      })) {
    check.fail("gate's activation is '", in.gate.activation, "', which has no derivative here; ",
               "differentiate it yourself, and use quantize_gradient");
  }
  const int64_t rows = in.grad.size(0);
  check.tensor("x", in.x, {in.grad.dtype});
  check.shape("x", in.x, {.rank = 2, .shape = {rows, parts_of(gate.epilogue) * in.grad.size(1)}});
  if (in.row_weights) {
    check.tensor("row_weights", *in.row_weights, {DType::kFloat32});
    check.shape("row_weights", *in.row_weights, {.rank = 1, .shape = {rows}});
  }
  return gate;
}

struct Validated {
  Gradient x_grad;
  GateBackward job;  // without `x_grad`, which is yet to get its scratch memory
};

Validated validate(Checker& check, const GateInputs& in, const GateGradients& out,
                   const GradientOptions& options) {
  GateBackward job{.gate = check_inputs(check, in)};
  if (in.row_weights) job.row_weights = as_matrix(*in.row_weights);
  const Gradient x_grad = check_gradient(check, in.x, out.x_grad, options);
  Quantization& activation = job.results[GateBackward::kActivation];
  activation = check_layout(check, in.grad, options);
  if (out.activation) {
    activation.transposed = check_transposed(check, kActivation, *out.activation, activation);
  }
  if (out.dots) {
    check.tensor(kDots, *out.dots, {DType::kFloat32});
    check.shape(kDots, *out.dots, ScaleShapes(in.grad).per_row);
    check.writable(kDots, *out.dots);
    job.dots = as_matrix(*out.dots);
  }
  check.all_apart({data_of(kDirect, out.x_grad.direct),
                   scales_of(kDirect, out.x_grad.direct),
                   data_of(kTransposed, out.x_grad.transposed),
                   scales_of(kTransposed, out.x_grad.transposed),
                   {kColumnSums, address_of(out.x_grad.column_sums)},
                   data_of(kActivation, out.activation),
                   scales_of(kActivation, out.activation),
                   {kDots, address_of(out.dots)}},
                  {{"grad", &in.grad},
                   {"x", &in.x},
                   {"row_weights", address_of(in.row_weights)},
                   {"offsets", address_of(options.offsets)}});
  return {x_grad, job};
}

}  // namespace
}  // namespace detail

size_t gate_backward_scratch_bytes(const GateInputs& in, const GateGradients& out,
                                   const GradientOptions& options) {
  detail::Checker check("gate_backward");
  return detail::validate(check, in, out, options).x_grad.scratch_bytes();
}

void gate_backward(const GateInputs& in, const GateGradients& out, const GradientOptions& options) {
  using namespace detail;
  Checker check("gate_backward");
  auto [x_grad, job] = validate(check, in, out, options);
  x_grad.take_scratch(check, options.scratch);
  job.results[GateBackward::kXGrad] = x_grad.quantization;
  const Device device = in.grad.device;
  if (const Grid grid = grid_for(check, job.layout().blocks()); grid.ctas > 0) {
    device.is_cuda() ? launch(Gpu(device.index), job, grid, options) : cpu::gate_backward(job);
  }
  finish_column_sums(x_grad, device, options);
}

}  // namespace octile
