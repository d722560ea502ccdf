#include "host/cost_model.h"

#include <algorithm>

namespace octile::detail {

double estimate_us(const Plan& plan, const PlanRequest& request) {
  const KernelShape& shape = plan.shape();
  const TileShape tile = shape.tile();
  const int jobs = request.groups * plan.tiling().jobs(request.extent());
  const int ctas = std::min(jobs, plan.clusters) * plan.cluster.size();
  const double per_sm = ceil_div(ctas, request.hardware.sms);
  const double rows = std::min(request.rows, tile.rows);
  const double busy = shape.swapped() ? shape.height() : round_up(static_cast<int>(rows), 64);
  const double math = busy * shape.width / 32 * (shape.layout == Layout::kPerBlock ? 1 : 1.3);
  const double loads = (rows + tile.cols) * 128 / 56;
  const double l2 = (rows / plan.cluster.cols + 1.0 * tile.cols / plan.cluster.rows) * 128 / 36;
  const double block = std::max(
      {per_sm * std::max({math, loads, l2}), 150.0 + 2 * shape.width, 1400.0 / plan.stages});
  const double cycles = ceil_div(jobs, plan.clusters) *
                        (ceil_div(request.k_blocks, plan.cluster.k_splits) * block + 600);
  return cycles / 1750 + (plan.cluster.k_splits > 1 ? 0.7 : 0);
}

}  // namespace octile::detail
