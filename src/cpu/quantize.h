// The CPU back end for the quantizers.
#pragma once

#include "core/quantization.h"

namespace octile::detail::cpu {

void quantize(const Quantization& job);
void dequantize(const Dequantization& job);

}  // namespace octile::detail::cpu
