// The CPU back end for products. It runs the GPU's plans and scheduler, a cluster at a time.
#pragma once

#include <span>
#include <vector>

#include "core/epilogue/kinds.h"
#include "core/flat_groups.h"
#include "core/plan.h"
#include "core/problem.h"

namespace octile::detail::cpu {

/// `problems` has one problem for each group of a list, and otherwise just one.
void gemm(std::span<const Problem> problems, const Groups& groups, const Plan& plan,
          const ActivationParams& activation = {});

void unflatten(const Unflattening& job);

/// The memory of a RowRuns.
std::vector<RowRun> find_row_runs(const RowIds& ids);

}  // namespace octile::detail::cpu
