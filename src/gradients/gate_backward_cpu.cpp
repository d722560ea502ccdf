// gate_backward on the CPU: it writes both results out whole, and hands them to the quantizer.
#include <vector>

#include "core/lanes.h"
#include "gemm/cpu/exact_math.h"
#include "gradients/gate_backward.h"
#include "runtime/parallel.h"

namespace octile::detail::cpu {
namespace {

/// A result before it is quantized, in the type and shape of the input whose place it takes.
struct Unquantized {
  std::vector<std::byte> memory;
  Quantization job;

  explicit Unquantized(const Quantization& result) : job(result) {
    const Extent& extent = job.groups.extent;
    memory.resize(int64_t{extent.rows} * extent.cols * element_bytes(job.input.dtype));
    job.input = {memory.data(), 0, extent.cols, 1, job.input.dtype};
  }
};

template <Differentiable Epilogue>
void differentiate_row(const GateBackward& job, int row, const Matrix& activation,
                       const Matrix& x_grad) {
  const int cols = job.layout().groups.extent.cols;
  const float weight = job.weight(row);
  for (int first = 0; first < cols; first += kBlock) {
    const float dot = sum_by_patches(kBlock, [&](float sum, int i) {
      const int col = first + i;
      float inputs[Epilogue::kParts];
      for (int part = 0; part < Epilogue::kParts; ++part)
        inputs[part] = job.x().load(0, row, part * cols + col);
      const auto [value, slopes] = differentiate<ExactMath>(Epilogue{}, job.gate.params, inputs);
      const float grad = job.grad().load(0, row, col);
      activation.store(0, row, col, value * weight);
      for (int part = 0; part < Epilogue::kParts; ++part)
        x_grad.store(0, row, part * cols + col, slopes[part] * (grad * weight));
      return std::fma(grad, value, sum);
    });
    if (job.dots.data != nullptr) job.store_dot(row, first / kBlock, dot);
  }
}

}  // namespace

void gate_backward(const GateBackward& job) {
  const Unquantized activation(job.results[GateBackward::kActivation]);
  const Unquantized x_grad(job.results[GateBackward::kXGrad]);
  const Groups& groups = job.layout().groups;
  const Extent& extent = groups.extent;
  const int end = groups.is_routed() ? last_end<SingleLane>(groups, extent.rows) : extent.rows;
  parallel_for(end, kOperationsPerElement * end * extent.cols, [&](int64_t row) {
    Epilogues::with(job.gate.epilogue, [&]<class Epilogue>(Epilogue /*epilogue*/) {
      if constexpr (Differentiable<Epilogue>) {
        differentiate_row<Epilogue>(job, static_cast<int>(row), activation.job.input,
                                    x_grad.job.input);
      }
    });
  });
  if (groups.zero_unused && job.dots.data != nullptr) {
    for (int row = end; row < extent.rows; ++row) {
      for (int block = 0; block < extent.cols / kBlock; ++block) job.store_dot(row, block, 0);
    }
  }
  quantize(activation.job);
  quantize(x_grad.job);
}

}  // namespace octile::detail::cpu
