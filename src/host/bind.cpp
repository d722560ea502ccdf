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

/// Encodes the maps of an operand that a CTA loads in boxes of `box_rows` rows.
void bind_operand(OperandMaps& maps, OperandBoxes& boxes, const Gpu& gpu,
                  const MapGeometry& geometry, DType dtype, int box_rows, bool rows_are_known) {
  const int tail_rows =
      rows_are_known ? geometry.sizes[1] % box_rows : OperandMaps::kDefaultTailRows;
  boxes.box_rows = box_rows;
  boxes.tail_rows = tail_rows;
  gpu.encode(maps.box, geometry, dtype, box_rows);
  if (tail_rows > 0) {
    gpu.encode(maps.tail, geometry, dtype, tail_rows);
  } else {
    maps.tail = maps.box;
  }
}

}  // namespace

Repacks::Repacks(Problem& problem, int groups, Scratch& scratch)
    : tokens(plan_repack(problem.tokens, groups, problem.m, problem.k, scratch)),
      weights(plan_repack(problem.weights, groups, problem.n, problem.k, scratch)) {}

void Repacks::launch(const Gpu& gpu, const ExecutionOptions& options) const {
  constexpr int kCtasPerSm = 8;
  const int sms = gpu.hardware().sms;
  const int most_ctas =
      options.num_sms > 0 && options.num_sms < sms ? options.num_sms : sms * kCtasPerSm;
  for (const auto& job : {tokens, weights}) {
    if (!job) continue;
    const int64_t tiles = int64_t{job->matrices} * ceil_div(job->rows, RepackParams::kTile) *
                          ceil_div(job->cols, RepackParams::kTile);
    gpu.launch(repack_entry(), {std::min<int64_t>(tiles, most_ctas), RepackParams::kThreads}, &*job,
               options);
  }
}

bool suits_tma_store(const Problem& problem, const KernelShape& shape) {
  const Output& output = problem.output;
  const int bytes = element_bytes(output.values.dtype);
  const int chunk_cols = OutputSlot::kRowBytes / bytes;
  if (!shape.can_store_by_tma(output.values.dtype)) return false;
  if (!tma_can_address(output.values, problem.m) || problem.n * bytes % kTmaAlignment != 0) {
    return false;
  }
  // A last chunk that steps back can neither be added nor be placed by the column map.
  const bool whole_chunks = shape.width % chunk_cols == 0;
  // TMA would round a 16-bit value before adding it, which makes two roundings.
  if (output.accumulate && !(bytes == 4 && whole_chunks)) return false;
  return output.head_gap == 0 || (whole_chunks && heads_are_multiples_of(output, chunk_cols) &&
                                  output.head_gap * bytes % kTmaAlignment == 0);
}

void note_alignment(Output& output) {
  output.vectorized = output.values.has_aligned_octets() &&
                      heads_are_multiples_of(output, kOctet) && output.head_gap % kOctet == 0;
}

void bind(Binding& binding, const Gpu& gpu, const Problem& problem, int groups, const Plan& plan,
          bool rows_are_known) {
  binding.describe(problem);
  const TileShape tile = plan.shape().tile();
  // CTAs that share an operand need a box each.
  const int token_box = std::min(tile.row_unit, tile.rows / plan.cluster.cols);
  const int weight_box = tile.cols / plan.cluster.rows;
  if (problem.k > 0) {
    bind_operand(binding.token_maps, binding.token_boxes, gpu,
                 operand_geometry(problem.tokens, groups, problem.m, problem.k),
                 problem.tokens.dtype, token_box, rows_are_known);
    bind_operand(binding.weight_maps, binding.weight_boxes, gpu,
                 operand_geometry(problem.weights, groups, problem.n, problem.k),
                 problem.weights.dtype, weight_box, !plan.shape().is_list);
  } else {
    binding.token_boxes = {token_box, OperandMaps::kDefaultTailRows, 0};
    binding.weight_boxes = {weight_box, OperandMaps::kDefaultTailRows, 0};
  }
  binding.has_output_map = suits_tma_store(problem, plan.shape());
  if (binding.has_output_map) {
    gpu.encode(binding.output_map, output_geometry(problem, groups), problem.output.values.dtype,
               kWarpRows);
  }
}

void launch_gemm(const Gpu& gpu, GemmParams& params, const LaunchOptions& options) {
  const Plan& plan = params.plan;
  params.shared = plan.shared();
  gpu.launch(gemm_entry(plan.kernel),
             {int64_t{plan.clusters} * plan.cluster.size(), plan.shape().threads(),
              plan.cluster.size(), params.shared.total_bytes},
             &params, options);
}

}  // namespace octile::detail
