#include "gemm/plan/describe.h"

#include <sstream>

namespace octile::detail {

std::string describe(const PlanRequest& request) {
  // As in Grouping.
  static constexpr std::array kGroupings{"dense", "offsets", "counts", "indices", "wgrad", "list"};
  std::ostringstream text;
  text << kGroupings.at(static_cast<size_t>(request.grouping)) << " groups=" << request.groups
       << " rows=" << request.rows << " cols=" << request.cols << " k_blocks=" << request.k_blocks;
  text << " output_bytes=" << request.output_bytes;
  if (request.gathers) text << " gathered";
  if (request.batch_invariant) text << " batch_invariant";
  if (request.num_sms > 0) text << " num_sms=" << request.num_sms;
  return text.str();
}

std::string describe(const Plan& plan) {
  // As in OutputBuffer.
  static constexpr std::array kBuffers{"one slot", "whole tile", "in stages", "stored by feeder"};
  std::ostringstream text;
  text << short_name(plan) << ", " << plan.clusters * plan.cluster.size() << " CTAs, "
       << plan.stages << " stages, output " << kBuffers.at(static_cast<size_t>(plan.output_buffer));
  return text.str();
}

std::string short_name(const Plan& plan) {
  const KernelShape& shape = plan.shape();
  const ClusterShape& cluster = plan.cluster;
  std::ostringstream text;
  text << shape.tile().rows << 'x' << shape.tile().cols << ' ' << layout_name(shape);
  if (shape.epilogue != EpilogueKind::kPlain) text << ' ' << name_of(shape.epilogue);
  if (cluster.sharers() > 1) text << ", " << cluster.rows << 'x' << cluster.cols;
  if (cluster.k_splits > 1) text << ", K/" << cluster.k_splits;
  return text.str();
}

const char* layout_name(const KernelShape& shape) {
  // As in Layout.
  static constexpr std::array kLayouts{"per_block", "per_row", "swapped", "outer"};
  if (shape.quantizes_tokens) return "quantizing";
  if (shape.has_short_scale_runs) return "short_runs";
  return shape.side_by_side ? "side_by_side" : kLayouts.at(static_cast<size_t>(shape.layout));
}

}  // namespace octile::detail
