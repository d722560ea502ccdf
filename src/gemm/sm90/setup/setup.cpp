#include "gemm/sm90/setup/setup.h"

#include <algorithm>
#include <utility>

namespace octile::detail {
namespace {

std::optional<RepackParams> plan_repack(Matrix& operand, int groups, int rows, int k,
                                        Scratch& scratch, bool is_gathered = false) {
  // A gathered row is copied in whole units, the last of which must not reach past the tensor.
  const bool suits = tma_can_address(operand, rows) && (!is_gathered || k % kTmaAlignment == 0);
  if (rows == 0 || k == 0 || suits) return std::nullopt;
  const int matrices = operand.group_stride != 0 ? groups : 1;
  const int64_t pitch = round_up(k, k_per_stage(operand.dtype));
  const int64_t matrix_size = rows * pitch;
  const Matrix copy{scratch.take(matrices * matrix_size * element_bytes(operand.dtype)),
                    matrices > 1 ? matrix_size : 0, pitch, 1, operand.dtype};
  return RepackParams{std::exchange(operand, copy), copy, matrices, rows, k};
}

std::optional<UnflattenParams> plan_unflattening(Product& product, Scratch& scratch) {
  if (!product.flat_k) return std::nullopt;
  const auto [tokens, weights] = product.unflatten_into(scratch);
  return UnflattenParams{{tokens, weights}};
}

/// The largest useful grid for a kernel that only copies.
int copy_ctas(const Gpu& gpu, const ExecutionOptions& options) {
  constexpr int kCtasPerSm = 8;
  const int sms = gpu.hardware(options.stream).sms;
  return options.num_sms > 0 && options.num_sms < sms ? options.num_sms : sms * kCtasPerSm;
}

}  // namespace

Repacks::Repacks(Problem& problem, int groups, Scratch& scratch)
    : tokens(plan_repack(problem.tokens, groups, problem.stored_tokens(), problem.k, scratch,
                         problem.gather.is_used())),
      weights(plan_repack(problem.weights, groups, problem.weight_rows(), problem.k, scratch)) {}

void Repacks::launch(const Gpu& gpu, const ExecutionOptions& options) const {
  if (!tokens && !weights) return;
  for (const auto& job : {tokens, weights}) {
    if (!job) continue;
    const int most_ctas = copy_ctas(gpu, options);
    const int64_t tiles = int64_t{job->matrices} * ceil_div(job->rows, RepackParams::kTile) *
                          ceil_div(job->cols, RepackParams::kTile);
    gpu.launch(kRepackKernel, {std::min<int64_t>(tiles, most_ctas), RepackParams::kThreads}, *job,
               options);
  }
}

Setup::Setup(Product& product, Scratch& scratch)
    : unflattenings(plan_unflattening(product, scratch)),
      repacks(product.problem, product.groups.count, scratch) {
  if (product.groups.grouping != Grouping::kRuns) return;
  void* memory = scratch.take(RowRuns::bytes(product.problem.m));
  row_runs = {product.row_ids(), RowRuns::at(memory)};
  product.groups.routing = memory;
}

void Setup::launch(const Gpu& gpu, const ExecutionOptions& options) const {
  if (unflattenings) {
    gpu.launch(kUnflattenKernel, {copy_ctas(gpu, options), UnflattenParams::kThreads},
               *unflattenings, options);
  }
  repacks.launch(gpu, options);
  if (!row_runs) return;
  constexpr int kRowsPerCta = RowRunsParams::kRowsPerThread * RowRunsParams::kThreads;
  int ctas = std::min(ceil_div(row_runs->ids.rows, kRowsPerCta), RowRunsParams::kMaxCtas);
  ctas = std::min(ctas, gpu.hardware(options.stream).largest_cluster());
  if (options.num_sms > 0) ctas = std::min(ctas, options.num_sms);
  gpu.launch(kRowRunsKernel, {ctas, RowRunsParams::kThreads, ctas}, *row_runs, options);
}

}  // namespace octile::detail
