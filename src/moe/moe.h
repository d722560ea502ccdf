// Runs a validated expert layer. The Python binding comes in here, so that it validates only once.
#pragma once

#include "moe/check.h"
#include "runtime/scratch.h"

namespace octile::detail {

size_t scratch_bytes(const ExpertLayer& layer);
void run(const ExpertLayer& layer, const Scratch& scratch, const ExecutionOptions& options);

}  // namespace octile::detail
