// moe, moe_route and moe_combine: connect the steps, and hand each over to a back end.
#include "moe/moe.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "gemm/gemm.h"
#include "gemm/select_plan.h"
#include "moe/cpu.h"
#include "moe/kernels.h"
#include "runtime/gpu.h"
#include "runtime/scratch.h"

namespace octile {
namespace detail {
namespace {

void route(const TokenRouting& job, Device device, const LaunchOptions& options) {
  if (!device.is_cuda()) return cpu::route(job);
  const Gpu gpu(device.index);
  const TopkIds& topk = job.sorting.topk;
  const RouteParams params{job, topk.count() <= RouteParams::kMostChoicesToSort};
  int64_t ctas = TokenPieces{topk.tokens, job.hidden}.count();
  if (params.sorts) {
    ctas += ceil_div(topk.experts, TokenPieces::kThreads / kWarpSize);
  } else {
    const int64_t clusters = std::max(1, ceil_div(topk.experts, SortGrid::kExpertsPerCluster));
    const int size = std::min(ceil_div(topk.count(), 2 * SortGrid::kThreads),
                              gpu.hardware(options.stream).largest_cluster());
    gpu.launch(kSortByExpertKernel, {clusters * size, SortGrid::kThreads, size}, job.sorting,
               options);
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

/// Gives what passes between the steps its place in scratch memory.
void connect(ExpertLayer& layer, Scratch& scratch) {
  Sorting& sorting = layer.routing.sorting;
  Problem& gate_up = layer.gate_up.problem;
  Problem& down = layer.down.problem;
  const int rows = sorting.topk.count();
  const int hidden = layer.routing.hidden;

  sorting.offsets = static_cast<int*>(scratch.take(sorting.topk.experts * sizeof(int)));
  sorting.rows = static_cast<int*>(scratch.take(rows * sizeof(int)));
  layer.gate_up.groups.routing = layer.down.groups.routing = sorting.offsets;
  layer.combination.rows = sorting.rows;

  // The routed tokens are dead before the second product writes, and take the same memory.
  const bool keeps_floats = layer.combination.output.dtype == DType::kFloat32;
  down.output.values =
      take_rows(scratch, rows, hidden, keeps_floats ? DType::kFloat32 : DType::kBFloat16);
  layer.combination.input = gate_up.tokens = down.output.values;
  layer.combination.input_rows = rows;
  gate_up.tokens.dtype = DType::kFloat8E4M3;
  gate_up.token_scales = {take_scales(scratch, rows, hidden)};
  layer.routing.output = {gate_up.tokens, gate_up.token_scales};

  down.tokens = gate_up.output.values = take_rows(scratch, rows, gate_up.n, DType::kFloat8E4M3);
  down.token_scales.values = layer.gate_up.activation.out_scales =
      take_scales(scratch, rows, gate_up.n);
}

bool is_empty(const ExpertLayer& layer) {
  return layer.combination.tokens == 0 || layer.combination.hidden == 0;
}

/// For the steps' inputs and outputs, and then for whatever the products need.
size_t memory_needed(ExpertLayer layer) {
  Scratch sizer;
  connect(layer, sizer);
  return sizer.used() + std::max(scratch_bytes(layer.gate_up), scratch_bytes(layer.down));
}

/// No plan suits both products, so one that is forced is meant for the second.
void run_unforced(const Product& product, const Scratch& scratch, const ExecutionOptions& options) {
  const struct Pause {
    std::optional<Plan> forced = std::exchange(plan_probe().forced, std::nullopt);
    ~Pause() { plan_probe().forced = forced; }
  } pause;
  run(product, scratch, options);
}

void run_steps(ExpertLayer layer, Scratch scratch, const ExecutionOptions& options) {
  const Device device = layer.down.device;
  connect(layer, scratch);
  route(layer.routing, device, options);
  run_unforced(layer.gate_up, scratch, options);
  layer.down.has_ready_weights_and_routing = !layer.gate_up.is_empty();
  run(layer.down, scratch, options);
  combine(layer.combination, device, options);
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
