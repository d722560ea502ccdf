// What the rough model misses, learned from timings by a small neural network.
#pragma once

#include <numbers>

#include "gemm/planner/features.h"

namespace octile::detail {

inline constexpr double kGreatestCorrection = std::numbers::e;

/// A factor for the rough time.
double correction(const Features& features);

}  // namespace octile::detail
