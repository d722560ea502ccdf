// The `Math` that epilogues use on the CPU.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace octile::detail::cpu {

struct ExactMath {
  OCTILE_PORTABLE static float exp2(float value) { return std::exp2(value); }
  OCTILE_PORTABLE static float reciprocal(float value) { return 1.0F / value; }
};

}  // namespace octile::detail::cpu
