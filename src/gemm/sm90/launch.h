// The Hopper back end for products: turns one and its plan into launches.
#pragma once

#include "gemm/core/product.h"
#include "gemm/plan/request.h"
#include "gemm/sm90/pipeline/params.h"
#include "runtime/gpu.h"

namespace octile::detail {

/// The scratch memory that `launch` needs.
size_t setup_bytes(Product product);

void launch(const Gpu& gpu, Product product, const PlanRequest& request,
            const SelectedPlan& selected, Scratch scratch, const ExecutionOptions& options,
            const TokenRows& token_rows = {});

/// `params` needs its descriptors or list, and its groups.
void launch_gemm(const Gpu& gpu, GemmParams& params, const SelectedPlan& selected,
                 const LaunchOptions& options);

}  // namespace octile::detail
