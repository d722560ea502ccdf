// What the rough model misses, learned from timings by a small neural network.
#pragma once

#include "host/cost_model.h"

namespace octile::detail {

/// A factor for the rough time, between 1 / e and e.
double correction(const Traits& traits);

}  // namespace octile::detail
