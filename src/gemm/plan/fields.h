// Plans and requests as lists of integers, for tuning tables and for Python. The structured
// bindings stop compiling when a struct gains a field that is not listed here.
#pragma once

#include <tuple>

#include "gemm/plan/request.h"

namespace octile::detail {

/// In their order in the struct, which `Plan` in python/octile/_runtime/planner.py follows.
auto plan_fields(auto& plan) {
  auto& [kernel, cluster, clusters, stages, output_buffer, band, prefetch_blocks, handover_blocks,
         streaming_rows, fetch_ahead] = plan;
  return std::tie(kernel, cluster.rows, cluster.cols, cluster.k_splits, clusters, stages,
                  output_buffer, band, prefetch_blocks, handover_blocks, streaming_rows,
                  fetch_ahead);
}

/// All but the hardware and `gathers`.
auto request_fields(auto& request) {
  auto& [hardware, grouping, groups, rows, cols, k_blocks, operands, output_bytes, weight_scales,
         batch_invariant, num_sms, epilogue, has_few_rows, row_alignment, gathers] = request;
  return std::tie(grouping, groups, rows, cols, k_blocks, operands, output_bytes, weight_scales,
                  batch_invariant, num_sms, epilogue, has_few_rows, row_alignment);
}

}  // namespace octile::detail
