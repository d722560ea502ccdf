// The epilogues' activations with their derivatives, for both back ends.
#pragma once

#include "gemm/epilogue/kinds.h"

namespace octile::detail {

template <int kParts>
struct Differentiated {
  float value;           // as the epilogue's `apply` computes it
  float slopes[kParts];  // zero for an input that is beyond the limit
};

template <class Math>
OCTILE_PORTABLE Differentiated<2> differentiate(Gated /*epilogue*/, const ActivationParams& params,
                                                const float* inputs) {
  constexpr float kLog2E = 1.44269504F;
  const bool is_limited = params.limit <= kFloatMax;
  const bool caps_gate = is_limited && inputs[0] > params.limit;
  const bool caps_up = is_limited && fabsf(inputs[1]) > params.limit;
  const float gate = caps_gate ? params.limit : inputs[0];
  const float up = (caps_up ? copysignf(params.limit, inputs[1]) : inputs[1]) + params.beta;

  float exponent = -params.alpha * kLog2E * gate;
  float steepness = params.alpha;  // of the sigmoid's argument
  if (params.cubic != 0.0F) {
    exponent = fmaf(-params.cubic * kLog2E * gate, gate * gate, exponent);
    steepness = fmaf(3.0F * params.cubic, gate * gate, steepness);
  }
  const float sigmoid = Math::reciprocal(1.0F + Math::exp2(exponent));
  const float gated = gate * sigmoid;
  const float slope = fmaf(fmaf(-gated, sigmoid, gated), steepness, sigmoid);
  return {gated * up, {caps_gate ? 0.0F : slope * up, caps_up ? 0.0F : gated}};
}

template <class Math>
OCTILE_PORTABLE Differentiated<1> differentiate(SquaredRelu /*epilogue*/,
                                                const ActivationParams& params,
                                                const float* inputs) {
  const float positive = clamp(inputs[0], 0.0F, params.limit);
  return {positive * positive, {inputs[0] > params.limit ? 0.0F : 2.0F * positive}};
}

template <class Epilogue>
concept Differentiable = requires(const ActivationParams& params, const float* inputs) {
  differentiate<void>(Epilogue{}, params, inputs);
};

}  // namespace octile::detail
