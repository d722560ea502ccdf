// A whole expert layer, validated.
#pragma once

#include "gemm/core/product.h"
#include "moe/core/steps.h"

namespace octile::detail {

/// The four steps. Whatever passes between them has no address yet.
struct ExpertLayer {
  TokenRouting routing;
  Product gate_up;
  Product down;
  Combination combination;
};

}  // namespace octile::detail
