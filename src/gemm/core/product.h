// A checked call, as the planner and both back ends take it.
#pragma once

#include <array>
#include <optional>
#include <utility>

#include "gemm/core/flat_groups.h"
#include "gemm/core/problem.h"
#include "octile/tensor.h"
#include "runtime/scratch.h"

namespace octile::detail {

/// A problem, and how it divides into groups.
struct Product {
  Problem problem;
  Groups groups;
  Device device;
  int expected_rows = 0;  // in a group; 0 if not known
  /// If set, the operands are flat groups with this much K in all.
  std::optional<int> flat_k;
  ActivationParams activation;
  /// If set, the tokens are still to be quantized, by this rule.
  std::optional<ScaleRule> token_rule;
  /// The routing and the weights were complete before the stream's previous kernel let this start.
  bool has_ready_weights_and_routing = false;

  /// With kRuns, `groups.routing` holds an id per row until the back end has made runs of them.
  [[nodiscard]] RowIds row_ids() const {
    return {static_cast<const int*>(groups.routing), groups.routing_stride, problem.m,
            groups.count};
  }
  [[nodiscard]] bool is_empty() const {
    return problem.m == 0 || problem.n == 0 || (groups.count == 0 && !groups.zero_unused);
  }

  /// Points flat operands at room for their padded copies, and returns the copies to be made.
  std::array<Unflattening, 2> unflatten_into(Scratch& scratch) {
    const auto plan = [&](Matrix& operand, int rows) {
      const Matrix padded{scratch.take(int64_t{rows} * problem.k), 0, problem.k, 1, operand.dtype};
      return Unflattening{std::exchange(operand, padded), padded, groups, rows, flat_k.value_or(0)};
    };
    return {plan(problem.tokens, problem.m), plan(problem.weights, problem.n)};
  }
};

}  // namespace octile::detail
