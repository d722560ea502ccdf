#include "moe/few_tokens/launch.h"

#include <algorithm>

#include "gemm/select_plan.h"
#include "gemm/sm90/descriptors.h"
#include "moe/few_tokens/params.h"

namespace octile::detail {
namespace {

int all_experts(const TopkIds& topk) { return std::max(topk.experts, topk.map_size); }

/// An expert's weights are read once for each choice of it. So choices must seldom meet, or the
/// weights must be too small to matter.
bool has_few_tokens(const ExpertLayer& layer) {
  constexpr int64_t kFewBytes = 32 << 20;
  const TopkIds& topk = layer.routing.sorting.topk;
  if (topk.experts == 0 || topk.top_k == 0 || topk.top_k > kWarpSize) return false;
  const Problem& first = layer.gate_up.problem;
  const double bytes = 1.0 * topk.count() * (first.weight_rows() + first.n) * first.k;
  return topk.count() <= PlanRequest::kFewRows &&
         (topk.tokens == 1 || 2 * topk.count() <= all_experts(topk) || bytes <= kFewBytes);
}

bool can_cut_into_pieces(const Problem& problem, const Matrix& tokens) {
  // Pieces times K blocks must suit a Divisor, and the jobs across a grid.
  constexpr int kLargest = 1 << 16;
  return problem.n > 0 && problem.k > 0 && std::max(problem.n, problem.k) <= kLargest &&
         problem.k % kVecSize == 0 && tma_can_address(problem.weights, problem.weight_rows()) &&
         element_bytes(tokens.dtype) <= 2 && tokens.has_aligned_vec8s();
}

/// Whether a row's sum under this plan is one that the inbox can repeat. With tokens on the left,
/// the order of more than two parts depends on the warp that has the row.
bool can_sum_alike(const Plan& plan, int rows) {
  const KernelShape& shape = plan.shape();
  return shape.layout != Layout::kOuter &&
         (shape.swapped() || plan.cluster.k_splits <= 2 || rows <= kWarpRows);
}

/// How one of the two products is cut up.
struct Jobs {
  int down;  // choices, or tokens
  int across;
  int pieces;    // in each
  int expected;  // that are not dropped
  int most_ctas;
  int most_stages;
};

class Launch {
 public:
  /// K is split as in `steps_plan`, so that the bits are those of `grouped_gemm`.
  Launch(const Gpu& gpu, const Hardware& hardware, const Product& product, const Plan& steps_plan,
         const Jobs& jobs, const PieceParams& params)
      : params_(params) {
    const int k_splits = steps_plan.cluster.k_splits;
    const int k_blocks = product.problem.extent().k_blocks;
    const int units = jobs.pieces * k_splits;
    const int units_per_cta =
        ceil_div(units, std::clamp(jobs.most_ctas / jobs.expected, 1, hardware.largest_cluster()));
    const int cluster_size = ceil_div(units, units_per_cta);
    const KernelShape& shape = steps_plan.shape();
    params_.units = units;
    params_.k_splits = k_splits;
    params_.by_k_splits = Divisor(k_splits);
    params_.by_k_blocks = Divisor(k_blocks);
    params_.units_of_rank = EvenShares::of(units, cluster_size);
    params_.blocks_of_part = EvenShares::of(k_blocks, k_splits);
    params_.first_parts = shape.swapped() ? shape.output_owners(k_splits) : 1;
    describe(gpu, product, cluster_size);
    lay_out(std::clamp(units_per_cta * ceil_div(k_blocks, k_splits), 2, jobs.most_stages),
            jobs.pieces);
    grid_ = {.ctas = cluster_size,
             .threads = kKernels[kPieceKernel].threads(),
             .cluster_size = cluster_size,
             .shared_bytes = params_.gemm.shared.total_bytes,
             .y = {jobs.down},
             .z = {jobs.across}};
  }

  void run(const Gpu& gpu, Kernel<PieceParams> kernel, const LaunchOptions& options) const {
    gpu.launch(kernel, grid_, params_, options);
  }

 private:
  void describe(const Gpu& gpu, const Product& product, int cluster_size) {
    const Problem& problem = product.problem;
    GemmParams& gemm = params_.gemm;
    gemm.plan = {.kernel = kPieceKernel,
                 .cluster = {.k_splits = cluster_size},
                 .streaming_rows = 1,
                 .fetch_ahead = false};
    gemm.descriptors.describe(problem, /*stores_by_tma=*/false);
    gemm.descriptors.token_scales = ScaleSource::of({}, problem.extent().k_blocks);
    encode_weights(gemm.descriptors, gpu, problem, product.groups.count, gemm.plan);
    gemm.groups = product.groups;
    gemm.activation = product.activation;
    params_.k = problem.k;
    params_.epilogue = problem.epilogue;
  }

  /// The inbox comes last. It is large enough for the last stage's wgmmas to read on into it.
  void lay_out(int stages, int pieces) {
    const int stages_end = int{sizeof(Header)} + stages * int{sizeof(PieceStage)};
    const int inbox_units = round_up(pieces, kPiecesAtOnce) * params_.k_splits;
    params_.gemm.shared = {.stages = stages,
                           .stages_end = stages_end,
                           .total_bytes = stages_end + inbox_units * int{sizeof(UnitSums)}};
  }

  PieceParams params_;
  Grid grid_{};
};

/// Two CTAs fill an SM. The down product's then start early only on the SMs that are left over.
Jobs gate_up_jobs(const Problem& problem, const TopkIds& topk, int sms) {
  const int across = ceil_div(problem.n, kBlock);
  return {.down = topk.count(),
          .across = across,
          .pieces = parts_of(problem.epilogue) * kPiecesPerBlock,
          .expected = ceil_div(topk.count() * topk.experts, all_experts(topk)) * across,
          .most_ctas = 2 * sms,
          .most_stages = 10};
}

/// Its pieces are short, and each starts with a wait. So several tokens get more, smaller CTAs.
Jobs down_jobs(const Problem& problem, const TopkIds& topk, int sms) {
  const int across = ceil_div(problem.n, kPieceCols);
  return {.down = topk.tokens,
          .across = across,
          .pieces = topk.top_k,
          .expected = topk.tokens * across,
          .most_ctas = (topk.tokens > 1 ? 4 : 2) * sms,
          .most_stages = topk.tokens > 1 ? 4 : 6};
}

}  // namespace

bool launch_for_few_tokens(const ExpertLayer& layer, const ExecutionOptions& options) {
  const TopkIds& topk = layer.routing.sorting.topk;
  const Problem& first = layer.gate_up.problem;
  const Problem& second = layer.down.problem;
  if (!layer.down.device.is_cuda() || !has_few_tokens(layer) || plan_probe().forced ||
      !can_cut_into_pieces(first, layer.routing.input.data) ||
      !can_cut_into_pieces(second, second.tokens)) {
    return false;
  }
  const Gpu gpu(layer.down.device.index);
  const Hardware& hardware = gpu.hardware(options.stream);
  if (options.num_sms > 0 && options.num_sms < hardware.sms) return false;
  const Plan first_plan = select_plan(request_for(layer.gate_up, hardware, options)).plan;
  const Plan second_plan = select_plan(request_for(layer.down, hardware, options)).plan;
  if (!can_sum_alike(first_plan, topk.count()) || !can_sum_alike(second_plan, topk.count()))
    return false;

  const Launch gate_up(
      gpu, hardware, layer.gate_up, first_plan, gate_up_jobs(first, topk, hardware.sms),
      {.topk = topk, .by_top_k = Divisor(topk.top_k), .tokens = layer.routing.input});
  const Launch down(gpu, hardware, layer.down, second_plan, down_jobs(second, topk, hardware.sms),
                    {.topk = topk,
                     .tokens = {second.tokens, second.token_scales},
                     .combination = layer.combination});
  gate_up.run(gpu, kGateUpPiecesKernel, options);
  down.run(gpu, kDownPiecesKernel, options);
  return true;
}

}  // namespace octile::detail
