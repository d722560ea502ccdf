// What the rough model misses, learned from timings by a small neural network.
#pragma once

#include <numbers>

#include "gemm/plan/cost_model.h"

namespace octile::detail {

inline constexpr double kGreatestCorrection = std::numbers::e;

/// A factor for the rough time.
double correction(const Traits& traits);

}  // namespace octile::detail
