// The CPU back end for the quantizers.
#pragma once

#include <span>

#include "quantize/quantization.h"

namespace octile::detail::cpu {

/// Readies one block of values for their cast to e4m3, and returns its scale.
float divide_by_scale(const ScaleRule& rule, std::span<float> values);

void quantize(const Quantization& job);
void dequantize(const Dequantization& job);

}  // namespace octile::detail::cpu
