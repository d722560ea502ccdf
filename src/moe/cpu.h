// The CPU back end for the steps around an expert layer's products.
#pragma once

#include "moe/core/steps.h"

namespace octile::detail::cpu {

void sort(const Sorting& job);
void route(const TokenRouting& job);
void combine(const Combination& job);

}  // namespace octile::detail::cpu
