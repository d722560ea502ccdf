#include "gemm/plan/quantizing.h"

#include <algorithm>
#include <bit>

#include "gemm/plan/legality.h"

namespace octile::detail {
namespace {

constexpr int kQuantizingKernel =
    std::ranges::find(kKernels, true, &KernelShape::quantizes_tokens) - kKernels.begin();

}  // namespace

std::optional<Plan> quantizing_plan(const Plan& plan, const PlanRequest& request) {
  /// Blocks of 1x128 that a CTA quantizes in the time that a kernel of their own would add.
  constexpr int kMostBlocks = 16;
  const int splits = plan.cluster.k_splits;
  // Among more than two CTAs, the order of a sum depends on the warp that has it.
  const bool sums_alike = splits <= 2 || plan.shape().swapped();
  if (request.grouping != Grouping::kUniform || request.epilogue != EpilogueKind::kPlain ||
      request.rows > kKernels[kQuantizingKernel].tile().rows || request.k_blocks == 0 ||
      plan.shape().layout == Layout::kOuter || !sums_alike) {
    return std::nullopt;
  }
  const int k_blocks = ceil_div(request.k_blocks, splits);
  if (k_blocks > kMaxStages ||
      static_cast<int>(std::bit_ceil<unsigned>(request.rows)) * k_blocks > kMostBlocks)
    return std::nullopt;

  Plan fused = plan;
  fused.kernel = kQuantizingKernel;
  fused.cluster = {.k_splits = splits};
  fused.clusters = most_jobs(fused, request);
  fused.stages = std::max(k_blocks, 2);
  fused.output_buffer = OutputBuffer::kInStages;
  fused.streaming_rows = request.rows;
  const int capacity = cluster_capacity(request, splits, ctas_that_fit(fused));
  return fused.clusters <= capacity ? std::optional(fused) : std::nullopt;
}

}  // namespace octile::detail
