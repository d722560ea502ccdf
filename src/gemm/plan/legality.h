// What a plan must obey to give a right result, and the facts about plans that go into that.
#pragma once

#include "gemm/plan/request.h"

namespace octile::detail {

bool is_legal(const Plan& plan, const PlanRequest& request);

bool kernel_serves(const KernelShape& shape, const PlanRequest& request);
/// Each CTA's part of a shared operand must start where the swizzle pattern does.
bool divides_operands(const ClusterShape& cluster, const TileShape& tile);
int least_stages(const Plan& plan);
/// How many of the plan's CTAs an SM has room for.
int ctas_that_fit(const Plan& plan);
/// How many clusters run at once when each SM holds `ctas_per_sm` of their CTAs.
int cluster_capacity(const PlanRequest& request, int cluster_size, int ctas_per_sm);

/// Whether the host can bound the number of jobs. If so, `most_jobs` is the bound.
bool knows_most_jobs(const PlanRequest& request);
int most_jobs(const Plan& plan, const PlanRequest& request);
/// Whether it is certain that no CTA gets a second tile.
bool has_one_round(const Plan& plan, const PlanRequest& request);
/// Whether a single matrix runs on the kernel's OneTileConfig.
bool takes_one_tile_form(const Plan& plan);

}  // namespace octile::detail
