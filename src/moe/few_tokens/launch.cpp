#include "moe/few_tokens/launch.h"

#include <algorithm>

#include "gemm/select_plan.h"
#include "gemm/sm90/descriptors.h"
#include "moe/few_tokens/params.h"
#include "runtime/knob.h"

namespace octile::detail {
namespace {

bool has_few_tokens(const TopkIds& topk) {
  return topk.top_k > 0 && topk.top_k <= kWarpSize && topk.count() <= knob("K_FEW", 32) &&
         topk.experts > 0;
}

bool can_cut_into_pieces(const Problem& problem, const Matrix& tokens) {
  // Pieces times blocks must suit a Divisor, and the jobs across a grid.
  constexpr int kLargest = 1 << 16;
  return problem.n > 0 && problem.k > 0 && std::max(problem.n, problem.k) <= kLargest &&
         problem.k % kVecSize == 0 && tma_can_address(problem.weights, problem.weight_rows()) &&
         element_bytes(tokens.dtype) <= 2 && tokens.has_aligned_vec8s();
}

struct Launch {
  PieceParams params;
  Grid grid;
};

/// K is split as the plan for the same step of `grouped_gemm` would, so that the bits are the same.
void prepare(Launch& launch, const Gpu& gpu, const Product& product, const PlanRequest& request,
             int pieces, Grid::Axis down, Grid::Axis across, int which) {
  const Problem& problem = product.problem;
  const Plan steps_plan = select_plan(request).plan;
  const int k_splits = knob(which ? "K_S2" : "K_S1", steps_plan.cluster.k_splits);
  const int k_blocks = problem.extent().k_blocks;
  const int units = pieces * k_splits;
  const int jobs = down.ctas * across.ctas;
  const int most_ctas =
      std::clamp(knob(which ? "K_C2" : "K_C1", 264) / jobs, 1, request.hardware.largest_cluster());
  const int units_per_cta = ceil_div(units, most_ctas);
  const int ctas = ceil_div(units, units_per_cta);
  const int stages = std::clamp(units_per_cta * ceil_div(k_blocks, k_splits), 2,
                                knob(which ? "K_ST2" : "K_ST1", which ? 6 : 5));
  const int stages_end = int{sizeof(Header)} + stages * int{sizeof(PieceStage)};

  PieceParams& params = launch.params;
  GemmParams& gemm = params.gemm;
  gemm.plan = {.kernel = kPieceKernel,
               .cluster = {.k_splits = ctas},
               .streaming_rows = knob("K_STREAM", 1),
               .fetch_ahead = knob("K_AHEAD", 0) != 0};
  params.knobs[3] = knob(which ? "K_LATE2" : "K_LATE1", 0);
  params.knobs[4] = knob("K_COLD", 0);
  // The last stage's wgmmas read on into the inbox.
  gemm.shared = {.stages = stages,
                 .stages_end = stages_end,
                 .total_bytes = stages_end +
                                round_up(pieces, kPiecesAtOnce) * k_splits * int{sizeof(UnitSums)}};
  gemm.descriptors.describe(problem, /*stores_by_tma=*/false);
  gemm.descriptors.token_scales = ScaleSource::of({}, k_blocks);
  encode_weights(gemm.descriptors, gpu, problem, product.groups.count, gemm.plan);
  gemm.groups = product.groups;
  gemm.activation = product.activation;
  params.k = problem.k;
  params.epilogue = problem.epilogue;
  params.units = units;
  params.k_splits = k_splits;
  params.by_k_splits = Divisor(k_splits);
  params.by_k_blocks = Divisor(k_blocks);
  params.units_of_rank = EvenShares::of(units, ctas);
  params.blocks_of_part = EvenShares::of(k_blocks, k_splits);
  params.first_parts =
      steps_plan.shape().swapped() ? steps_plan.shape().output_owners(k_splits) : 1;
  launch.grid = {ctas,  kKernels[kPieceKernel].threads(), ctas, gemm.shared.total_bytes, down,
                 across};
}

}  // namespace

bool launch_for_few_tokens(const ExpertLayer& layer, const ExecutionOptions& options) {
  const TopkIds& topk = layer.routing.sorting.topk;
  const Problem& first = layer.gate_up.problem;
  const Problem& second = layer.down.problem;
  if (!layer.down.device.is_cuda() || !has_few_tokens(topk) || plan_probe().forced ||
      !can_cut_into_pieces(first, layer.routing.input.data) ||
      !can_cut_into_pieces(second, second.tokens)) {
    return false;
  }
  const Gpu gpu(layer.down.device.index);
  const Hardware& hardware = gpu.hardware(options.stream);
  if (options.num_sms > 0 && options.num_sms < hardware.sms) return false;

  Launch gate_up{{.topk = topk, .by_top_k = Divisor(topk.top_k), .tokens = layer.routing.input}};
  prepare(gate_up, gpu, layer.gate_up, request_for(layer.gate_up, hardware, options),
          parts_of(first.epilogue) * kPiecesPerBlock, {topk.count()}, {ceil_div(first.n, kBlock)},
          0);
  gate_up.params.next_weights =
      WeightsAhead::of(second, (int64_t{knob("K_MB", 12)} << 20) / topk.count(),
                       static_cast<int>(gate_up.grid.ctas) * gate_up.grid.z.ctas);
  Launch down{{.topk = topk,
               .tokens = {second.tokens, second.token_scales},
               .combination = layer.combination}};
  prepare(down, gpu, layer.down, request_for(layer.down, hardware, options), topk.top_k,
          {topk.tokens}, {ceil_div(second.n, kPieceCols)}, 1);
  gpu.launch(kGateUpPiecesKernel, gate_up.grid, gate_up.params, options);
  gpu.launch(kDownPiecesKernel, down.grid, down.params, options);
  return true;
}

}  // namespace octile::detail
