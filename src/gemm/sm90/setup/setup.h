// What has to be written to scratch memory before a product's kernel can run.
#pragma once

#include <optional>

#include "gemm/core/product.h"
#include "gemm/sm90/setup/kernels.h"
#include "runtime/gpu.h"

namespace octile::detail {

/// The copies that a problem's operands need before TMA can load them.
struct Repacks {
  std::optional<RepackParams> tokens;
  std::optional<RepackParams> weights;

  /// Points `problem` at the copies.
  Repacks(Problem& problem, int groups, Scratch& scratch);
  void launch(const Gpu& gpu, const ExecutionOptions& options) const;
};

struct Setup {
  std::optional<UnflattenParams> unflattenings;
  Repacks repacks;
  std::optional<RowRunsParams> row_runs;

  /// Points `product` at the results.
  Setup(Product& product, Scratch& scratch);
  void launch(const Gpu& gpu, const ExecutionOptions& options) const;
};

}  // namespace octile::detail
