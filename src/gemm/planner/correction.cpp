#include "gemm/planner/correction.h"

#include <algorithm>
#include <cmath>

#include "runtime/vectorized.h"

namespace octile::detail {
namespace {

template <size_t kInputs, size_t kOutputs>
struct Layer {
  std::array<float, kInputs * kOutputs> weights;  // a row for each input
  std::array<float, kOutputs> biases;

  /// `values` are the weights and then the biases, in ten-thousandths.
  constexpr explicit Layer(const int16_t (&values)[(kInputs + 1) * kOutputs]) {
    const auto scaled = [](int16_t value) { return static_cast<float>(value) / 10000; };
    std::transform(values, values + weights.size(), weights.begin(), scaled);
    std::transform(values + weights.size(), std::end(values), biases.begin(), scaled);
  }
};

#include "gemm/planner/correction_weights.inc"

template <size_t kInputs, size_t kOutputs>
[[gnu::always_inline]] inline std::array<float, kOutputs> through(
    const Layer<kInputs, kOutputs>& layer, const std::array<float, kInputs>& inputs) {
  std::array<float, kOutputs> outputs = layer.biases;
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

OCTILE_VECTORIZED float evaluate(const std::array<float, std::tuple_size_v<Features>>& inputs) {
  return through(kLayer2, rectified(through(kLayer1, rectified(through(kLayer0, inputs)))))[0];
}

}  // namespace

double correction(const Features& features) {
  std::array<float, std::tuple_size_v<Features>> inputs{};
  std::ranges::transform(features, inputs.begin(), &Feature::value);
  return std::exp(std::tanh(evaluate(inputs)));
}

}  // namespace octile::detail
