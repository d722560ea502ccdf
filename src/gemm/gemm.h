// Runs validated products. The Python binding comes in here, so that it validates only once.
#pragma once

#include "gemm/check/products.h"
#include "runtime/scratch.h"

namespace octile::detail {

size_t scratch_bytes(const Product& product);
size_t scratch_bytes(const DenseProduct& dense);

/// `scratch` holds `scratch_bytes`, and stands in for that of `options`.
void run(const Product& product, const Scratch& scratch, const ExecutionOptions& options);
void run(const DenseProduct& dense, const Scratch& scratch, const ExecutionOptions& options);

/// Runs a product or an expert layer in the scratch memory of `options`, or refuses that.
template <class Job>
void run_in_given_scratch(std::string_view call, const Job& job, const ExecutionOptions& options) {
  run(job, Scratch(Checker(call), options.scratch, scratch_bytes(job)), options);
}

}  // namespace octile::detail
