#include "gemm/plan/correction.h"

#include <algorithm>
#include <cmath>

namespace octile::detail {
namespace {

template <size_t kInputs, size_t kOutputs>
struct Layer {
  float weights[kInputs * kOutputs];  // a row for each input
  float biases[kOutputs];
};

#include "gemm/plan/correction_weights.inc"

template <size_t kInputs, size_t kOutputs>
std::array<float, kOutputs> through(const Layer<kInputs, kOutputs>& layer,
                                    const std::array<float, kInputs>& inputs) {
  std::array<float, kOutputs> outputs = std::to_array(layer.biases);
  for (size_t input = 0; input < kInputs; ++input) {
    if (inputs[input] == 0) continue;
    for (size_t i = 0; i < kOutputs; ++i)
      outputs[i] += inputs[input] * layer.weights[input * kOutputs + i];
  }
  return outputs;
}

auto rectified(auto values) {
  for (float& value : values) value = std::max(value, 0.0F);
  return values;
}

}  // namespace

double correction(const Traits& traits) {
  const auto hidden = rectified(through(kLayer1, rectified(through(kLayer0, traits))));
  return std::exp(std::tanh(through(kLayer2, hidden)[0]));
}

}  // namespace octile::detail
