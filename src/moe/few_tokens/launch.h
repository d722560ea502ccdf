// An expert layer in two launches, for so few tokens that they seldom choose the same expert.
#pragma once

#include "moe/core/layer.h"
#include "octile/gemm.h"

namespace octile::detail {

/// Returns false, and does nothing, unless the layer suits these kernels. Its activations must have
/// their memory.
bool launch_for_few_tokens(const ExpertLayer& layer, const ExecutionOptions& options);

}  // namespace octile::detail
