#include "host/bind.h"

#include <algorithm>
#include <utility>

namespace octile::detail {
namespace {

std::optional<RepackParams> plan_repack(Matrix& operand, int groups, int rows, int k,
                                        Scratch& scratch) {
  if (rows == 0 || k == 0 || tma_can_address(operand, rows)) return std::nullopt;
  const int matrices = operand.group_stride != 0 ? groups : 1;
  const int64_t pitch = round_up(k, k_per_stage(operand.dtype));
  const int64_t matrix_size = rows * pitch;
  const Matrix copy{scratch.take(matrices * matrix_size * element_bytes(operand.dtype)),
                    matrices > 1 ? matrix_size : 0, pitch, 1, operand.dtype};
  return RepackParams{std::exchange(operand, copy), copy, matrices, rows, k};
}

bool heads_are_multiples_of(const Output& output, int cols) {
  return output.head_gap == 0 || (output.head_cols % cols == 0 && output.head_left % cols == 0);
}

/// The rows that tiles can have of an operand, in ascending order.
using Heights = std::array<int, Binding::kTokenRungs>;

Heights token_heights(const Problem& problem, const Tiling& tiling, bool rows_are_known) {
  const int full = tiling.tile.rows;
  if (!rows_are_known) {
    if (full > 2 * kSlabRows) return {8, 16, 32, 64, 96, 128, round_up(full * 3 / 4, 32), full};
    const auto part = [&](int sixteenths) { return full * sixteenths / 16; };
    return {part(1), part(2), part(4), part(6), part(8), part(10), part(12), full};
  }
  const Extent extent = problem.extent();
  const int last = std::min(tiling.job_rows(extent) * tiling.cluster.rows,
                            ceil_div(problem.m, tiling.tile.row_unit)) -
                   1;
  const auto height = [&](int tile_row) {
    return tiling.rows_of(extent, std::max(tile_row, 0)).size();
  };
  return {height(last), height(last - 1), height(0)};
}

Heights weight_heights(const Problem& problem, int full, bool cols_are_known) {
  if (!cols_are_known) return {full / 2, full};
  return {problem.n % full, std::min(problem.n, full)};
}

template <int kRungs>
void bind_operand(CUtensorMap (&maps)[kRungs], BoxLadder<kRungs>& ladder, const Gpu& gpu,
                  const MapGeometry& geometry, DType dtype, const Heights& heights, int sharers,
                  bool fetch_ahead) {
  int tallest = 0;
  for (const int rows : heights) {
    // Each part of a shared operand must start where the swizzle does.
    const int box_rows = sharers > 1 ? round_up(ceil_div(rows, sharers), kSwizzleRows) : rows;
    if (box_rows <= tallest) continue;
    gpu.encode(maps[ladder.rungs], geometry, dtype, box_rows, fetch_ahead);
    ladder.box_rows[ladder.rungs++] = tallest = box_rows;
  }
}

}  // namespace

Repacks::Repacks(Problem& problem, int groups, Scratch& scratch)
    : tokens(plan_repack(problem.tokens, groups, problem.m, problem.k, scratch)),
      weights(plan_repack(problem.weights, groups, problem.weight_rows(), problem.k, scratch)) {}

int copy_ctas(const Gpu& gpu, const ExecutionOptions& options) {
  constexpr int kCtasPerSm = 8;
  const int sms = gpu.hardware(options.stream).sms;
  return options.num_sms > 0 && options.num_sms < sms ? options.num_sms : sms * kCtasPerSm;
}

void Repacks::launch(const Gpu& gpu, const ExecutionOptions& options) const {
  for (const auto& job : {tokens, weights}) {
    if (!job) continue;
    const int most_ctas = copy_ctas(gpu, options);
    const int64_t tiles = int64_t{job->matrices} * ceil_div(job->rows, RepackParams::kTile) *
                          ceil_div(job->cols, RepackParams::kTile);
    gpu.launch(repack_entry(), {std::min<int64_t>(tiles, most_ctas), RepackParams::kThreads}, &*job,
               options);
  }
}

bool suits_tma_store(const Problem& problem, const KernelShape& shape) {
  const Output& output = problem.output;
  const int bytes = element_bytes(output.values.dtype);
  if (!shape.can_store_by_tma(output.values.dtype)) return false;
  if (!tma_can_address(output.values, problem.m) || problem.n * bytes % kTmaAlignment != 0) {
    return false;
  }
  // TMA would round a narrower value before adding it, which makes two roundings.
  if (output.accumulate && output.values.dtype != DType::kFloat32) return false;
  // No gap may fall inside a tile.
  return heads_are_multiples_of(output, shape.width) &&
         output.head_gap * bytes % kTmaAlignment == 0;
}

void note_alignment(Output& output) {
  output.vectorized = output.values.has_aligned_octets() &&
                      heads_are_multiples_of(output, kOctet) && output.head_gap % kOctet == 0;
}

void bind(Binding& binding, const Gpu& gpu, const Problem& problem, int groups, const Plan& plan,
          bool rows_are_known) {
  binding.describe(problem, suits_tma_store(problem, plan.shape()));
  const Tiling tiling = plan.tiling();
  if (problem.k > 0) {
    bind_operand(binding.token_maps, binding.token_boxes, gpu,
                 operand_geometry(problem.tokens, groups, problem.m, problem.k),
                 problem.tokens.dtype, token_heights(problem, tiling, rows_are_known),
                 plan.cluster.cols, plan.fetch_ahead);
    bind_operand(binding.weight_maps, binding.weight_boxes, gpu,
                 operand_geometry(problem.weights, groups, problem.weight_rows(), problem.k),
                 problem.weights.dtype,
                 weight_heights(problem, tiling.tile.cols, !plan.shape().is_list),
                 plan.cluster.rows, plan.fetch_ahead);
  }
  if (binding.has_output_map) {
    gpu.encode(binding.output_map, output_geometry(problem, groups), problem.output.values.dtype,
               kWarpRows, /*fetch_ahead=*/false);
  }
}

void launch_gemm(const Gpu& gpu, GemmParams& params, const LaunchOptions& options,
                 const void* specialized) {
  const Plan& plan = params.plan;
  params.shared = plan.shared();
  gpu.launch(specialized != nullptr ? specialized : gemm_entry(plan.kernel),
             {int64_t{plan.clusters} * plan.cluster.size(), plan.shape().threads(),
              plan.cluster.size(), params.shared.total_bytes},
             &params, options);
}

}  // namespace octile::detail
