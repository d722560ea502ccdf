// moe and its steps: connect them, and hand each over to a back end.
#include "moe/moe.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "gemm/gemm.h"
#include "gemm/select_plan.h"
#include "moe/cpu.h"
#include "moe/few_tokens/launch.h"
#include "moe/kernels.h"
#include "runtime/gpu.h"
#include "runtime/scratch.h"

namespace octile {
namespace detail {
namespace {

void sort(const Sorting& job, Device device, const LaunchOptions& options) {
  if (!device.is_cuda()) return cpu::sort(job);
  const Gpu gpu(device.index);
  const int64_t clusters = std::max(1, ceil_div(job.topk.experts, SortGrid::kExpertsPerCluster));
  const int size = std::clamp(ceil_div(job.topk.count(), 2 * SortGrid::kThreads), 1,
                              gpu.hardware(options.stream).largest_cluster());
  gpu.launch(kSortByExpertKernel, {clusters * size, SortGrid::kThreads, size}, job, options);
}

void route(const TokenRouting& job, Device device, const LaunchOptions& options) {
  if (!device.is_cuda()) return cpu::route(job);
  const Gpu gpu(device.index);
  const TopkIds& topk = job.sorting.topk;
  const RouteParams params{job, topk.count() <= RouteParams::kMostChoicesToSort};
  int64_t ctas = TokenPieces{topk.tokens, job.hidden}.count();
  if (params.sorts) {
    ctas += ceil_div(topk.experts, TokenPieces::kThreads / kWarpSize);
  } else {
    sort(job.sorting, device, options);
  }
  if (ctas > 0) gpu.launch(kRouteTokensKernel, {ctas, TokenPieces::kThreads}, params, options);
}

void combine(const Combination& job, Device device, const LaunchOptions& options) {
  if (job.tokens == 0 || job.hidden == 0) return;
  if (!device.is_cuda()) return cpu::combine(job);
  const Grid grid{TokenPieces{job.tokens, job.hidden}.count(), TokenPieces::kThreads};
  Gpu(device.index).launch(kCombineKernels[job.input.dtype], grid, job, options);
}

/// Rows that TMA can address.
Matrix take_rows(Scratch& scratch, int rows, int cols, DType dtype) {
  const int64_t pitch = round_up(cols, kTmaAlignment);
  return {scratch.take(rows * pitch * element_bytes(dtype)), 0, pitch, 1, dtype};
}

Matrix take_scales(Scratch& scratch, int rows, int cols) {
  const int64_t blocks = ceil_div(cols, kBlock);
  return {scratch.take(rows * blocks * sizeof(float)), 0, blocks, 1, DType::kFloat32};
}

/// With few choices, one kernel sorts them and copies the tokens, and the copies cost nothing.
bool gathers_tokens(const ExpertLayer& layer) {
  const TokenRouting& routing = layer.routing;
  const Product& product = layer.gate_up;
  return routing.sorting.topk.count() > RouteParams::kMostChoicesToSort &&
         weight_scales_of(product.problem, product.activation.up_scale_row) ==
             WeightScales::kPerBlock &&
         can_gather_from(routing.input.data, routing.sorting.topk.tokens, routing.hidden);
}

/// Gives the routing and the activations their place in scratch memory.
void connect(ExpertLayer& layer, Scratch& scratch) {
  Sorting& sorting = layer.routing.sorting;
  Problem& gate_up = layer.gate_up.problem;
  Problem& down = layer.down.problem;
  const int rows = sorting.topk.count();
  const auto take_ints = [&](int count) {
    return static_cast<int*>(scratch.take(count * sizeof(int)));
  };
  layer.gate_up.groups.routing = layer.down.groups.routing = sorting.offsets =
      take_ints(sorting.topk.experts);
  layer.combination.rows = sorting.rows = take_ints(rows);
  layer.combination.input_rows = rows;
  const bool keeps_floats = layer.combination.output.dtype == DType::kFloat32;
  layer.combination.input.dtype = down.output.values.dtype =
      keeps_floats ? DType::kFloat32 : DType::kBFloat16;
  down.tokens = gate_up.output.values = take_rows(scratch, rows, gate_up.n, DType::kFloat8E4M3);
  down.token_scales.values = layer.gate_up.activation.out_scales =
      take_scales(scratch, rows, gate_up.n);
}

/// Points the first product at the tokens, or at room for their copies.
void connect_tokens(ExpertLayer& layer, Scratch& scratch) {
  TokenRouting& routing = layer.routing;
  Problem& problem = layer.gate_up.problem;
  if (gathers_tokens(layer)) {
    routing.sorting.tokens = static_cast<int*>(scratch.take(problem.m * sizeof(int)));
    problem.gather = {routing.sorting.tokens, 1, routing.sorting.topk.tokens};
    problem.tokens = routing.input.data;
    problem.token_scales = routing.input.scales;
    if (routing.quantizes()) layer.gate_up.token_rule = routing.rule;
    // A quantizer then runs between the sort and the product.
    layer.gate_up.has_ready_weights_and_routing = routing.quantizes();
  } else {
    problem.tokens = take_rows(scratch, problem.m, problem.k, DType::kFloat8E4M3);
    problem.token_scales = {take_scales(scratch, problem.m, problem.k)};
    routing.output = {problem.tokens, problem.token_scales};
  }
}

/// The experts' outputs are the largest thing in scratch memory. If they are very large, they are
/// made and added up in slabs of this many columns.
int slab_cols(const ExpertLayer& layer) {
  constexpr int64_t kMostBytes = int64_t{512} << 20;
  const Problem& down = layer.down.problem;
  const int64_t bytes = int64_t{down.m} * down.n * element_bytes(down.output.values.dtype);
  const int64_t slabs = std::max<int64_t>(ceil_div(bytes, kMostBytes), 1);
  return std::min(static_cast<int>(round_up(ceil_div(int64_t{down.n}, slabs), 2 * kBlock)), down.n);
}

struct Slab {
  Product down;
  Combination combination;
};

Slab slab_at(const ExpertLayer& layer, int first_col, Scratch& scratch) {
  Slab slab{layer.down, layer.combination};
  Problem& down = slab.down.problem;
  Combination& sum = slab.combination;
  sum.hidden = slab.down.groups.extent.cols = down.n =
      std::min(slab_cols(layer), down.n - first_col);
  sum.input = down.output.values = take_rows(scratch, down.m, down.n, sum.input.dtype);
  down.weights = down.weights.from(first_col, 0);
  Scales& scales = down.weight_scales;
  scales.values = scales.values.from(first_col >> scales.row_shift, 0);
  for (Matrix* matrix : {&down.output.bias, &down.output.column_scales, &sum.residual, &sum.output})
    *matrix = matrix->from(0, first_col);
  slab.down.has_ready_weights_and_routing = !layer.gate_up.is_empty();
  return slab;
}

bool is_empty(const ExpertLayer& layer) {
  return layer.combination.tokens == 0 || layer.combination.hidden == 0;
}

/// What only the first product needs is dead before the second starts, and takes the same memory.
size_t memory_needed(ExpertLayer layer) {
  Scratch first;
  connect(layer, first);
  Scratch second = first;
  connect_tokens(layer, first);
  const Slab slab = slab_at(layer, 0, second);
  return std::max(first.used() + scratch_bytes(layer.gate_up),
                  second.used() + scratch_bytes(slab.down));
}

/// No plan suits both products, so one that is forced is meant for the second.
void run_unforced(const Product& product, const Scratch& scratch, const ExecutionOptions& options) {
  const struct Pause {
    std::optional<Plan> forced = std::exchange(plan_probe().forced, std::nullopt);
    ~Pause() { plan_probe().forced = forced; }
  } pause;
  run(product, scratch, options);
}

void run_first_product(ExpertLayer layer, Scratch scratch, const ExecutionOptions& options) {
  connect_tokens(layer, scratch);
  if (layer.gate_up.problem.gather.is_used()) {
    sort(layer.routing.sorting, layer.down.device, options);
  } else {
    route(layer.routing, layer.down.device, options);
  }
  run_unforced(layer.gate_up, scratch, options);
}

void run_steps(ExpertLayer layer, Scratch scratch, const ExecutionOptions& options) {
  connect(layer, scratch);
  if (launch_for_few_tokens(layer, options)) return;
  run_first_product(layer, scratch, options);
  for (int col = 0; col < layer.combination.hidden; col += slab_cols(layer)) {
    Scratch rest = scratch;
    const Slab slab = slab_at(layer, col, rest);
    run(slab.down, rest, options);
    combine(slab.combination, layer.down.device, options);
  }
}

}  // namespace

size_t scratch_bytes(const ExpertLayer& layer) {
  return layer.down.device.is_cuda() && !is_empty(layer) ? memory_needed(layer) : 0;
}

void run(const ExpertLayer& layer, const Scratch& scratch, const ExecutionOptions& options) {
  if (is_empty(layer)) return;
  if (layer.down.device.is_cuda()) return run_steps(layer, scratch, options);
  std::vector<std::byte> memory(memory_needed(layer));
  run_steps(layer, Scratch(memory.data()), options);
}

}  // namespace detail

void moe_sort(const TensorView& topk_ids, const SortedChoices& out, const SortOptions& options) {
  detail::sort(detail::validate_sort(topk_ids, out, options), topk_ids.device, options);
}

void moe_route(const Operand& x, const TensorView& topk_ids, const RoutedTokens& out,
               const RouteOptions& options) {
  detail::route(detail::validate_route(x, topk_ids, out, options), x.data.device, options);
}

void moe_combine(const TensorView& y, const TensorView& rows, const TensorView& topk_weights,
                 const TensorView& out, const LaunchOptions& options,
                 const std::optional<TensorView>& residual) {
  detail::combine(detail::validate_combine(y, rows, topk_weights, residual, out), y.device,
                  options);
}

void moe(const Operand& x, const Operand& w_gate_up, const Operand& w_down,
         const TensorView& topk_ids, const TensorView& topk_weights, const TensorView& out,
         const MoeOptions& options) {
  detail::run_in_given_scratch(
      "moe", detail::validate_moe(x, w_gate_up, w_down, topk_ids, topk_weights, out, options),
      options);
}

size_t moe_scratch_bytes(const Operand& x, const Operand& w_gate_up, const Operand& w_down,
                         const TensorView& topk_ids, const TensorView& topk_weights,
                         const TensorView& out, const MoeOptions& options) {
  return detail::scratch_bytes(
      detail::validate_moe(x, w_gate_up, w_down, topk_ids, topk_weights, out, options));
}

}  // namespace octile
