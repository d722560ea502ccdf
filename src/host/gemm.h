// Runs validated products. The Python binding comes in here, so that it validates only once.
#pragma once

#include "host/validate.h"

namespace octile::detail {

size_t scratch_bytes(const Product& product);
size_t scratch_bytes(const DenseProduct& dense);

void run(const Product& product, const ExecutionOptions& options);
void run(const DenseProduct& dense, const ExecutionOptions& options);

}  // namespace octile::detail
