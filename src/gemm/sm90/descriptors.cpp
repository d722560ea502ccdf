#include "gemm/sm90/descriptors.h"

#include <algorithm>

#include "gemm/core/map_geometry.h"

namespace octile::detail {
namespace {

bool heads_are_multiples_of(const Output& output, int cols) {
  return output.head_gap == 0 || (output.head_cols % cols == 0 && output.head_left % cols == 0);
}

/// The rows that tiles can have of an operand, in ascending order.
using Heights = std::array<int, Descriptors::kTokenBoxes>;

Heights token_heights(const Problem& problem, const Tiling& tiling, bool rows_are_known) {
  const int full = tiling.tile.rows;
  if (!rows_are_known || problem.m == 0) {
    if (full > 2 * kSlabRows) return {8, 16, 32, 64, 96, 128, round_up(full * 3 / 4, 32), full};
    const auto part = [&](int sixteenths) { return full * sixteenths / 16; };
    return {part(1), part(2), part(4), part(6), part(8), part(10), part(12), full};
  }
  const Extent extent = problem.extent();
  const int last = std::min(tiling.job_rows(extent) * tiling.cluster.rows,
                            ceil_div(problem.m, tiling.tile.row_unit)) -
                   1;
  const EvenShares units = tiling.row_units(extent);
  const auto height = [&](int tile_row) {
    return tiling.rows_of(extent, units[std::max(tile_row, 0)]).size();
  };
  return {height(last), height(last - 1), height(0)};
}

Heights weight_heights(const Problem& problem, int full, bool cols_are_known) {
  if (!cols_are_known) return {full / 2, full};
  return {problem.n % full, std::min(problem.n, full)};
}

template <int kCapacity>
void encode_operand(CUtensorMap (&maps)[kCapacity], BoxHeights<kCapacity>& boxes, const Gpu& gpu,
                    const MapGeometry& geometry, DType dtype, const Heights& heights, int sharers,
                    bool fetch_ahead) {
  std::ranges::fill(boxes.box_rows, boxes.kUnused);
  int tallest = 0;
  for (const int rows : heights) {
    // Each part of a shared operand must start where the swizzle does.
    const int box_rows = sharers > 1 ? round_up(ceil_div(rows, sharers), kSwizzleRows) : rows;
    if (box_rows <= tallest) continue;
    gpu.encode(maps[boxes.count], geometry, dtype, box_rows, fetch_ahead);
    boxes.box_rows[boxes.count++] = tallest = box_rows;
  }
}

}  // namespace

bool suits_tma_store(const Problem& problem, const KernelShape& shape) {
  const Output& output = problem.output;
  const int bytes = element_bytes(output.values.dtype);
  if (!shape.can_store_by_tma(output.values.dtype)) return false;
  if (!tma_can_address(output.values, problem.m) || problem.n * bytes % kTmaAlignment != 0) {
    return false;
  }
  // TMA can add FP32 sums, which need no rounding first. The warps can fetch 16-bit addends.
  const Matrix& addend = output.addend();
  const bool can_add =
      element_bytes(addend.dtype) == 2
          ? addend.has_aligned_vec8s() && problem.n % kVecSize == 0 && output.head_gap == 0
          : output.accumulate && addend.dtype == DType::kFloat32;
  if (output.adds() && !can_add) return false;
  // No gap may fall inside a tile.
  return heads_are_multiples_of(output, shape.width) &&
         output.head_gap * bytes % kTmaAlignment == 0;
}

void note_alignment(Output& output) {
  output.vectorized = output.values.has_aligned_vec8s() &&
                      (!output.adds() || output.addend().has_aligned_vec8s()) &&
                      heads_are_multiples_of(output, kVecSize) && output.head_gap % kVecSize == 0;
}

void encode_weights(Descriptors& descriptors, const Gpu& gpu, const Problem& problem, int groups,
                    const Plan& plan) {
  const KernelShape& shape = plan.shape();
  encode_operand(descriptors.weight_maps, descriptors.weight_boxes, gpu,
                 operand_geometry(problem.weights, groups, problem.weight_rows(), problem.k),
                 problem.weights.dtype, weight_heights(problem, shape.tile().cols, !shape.is_list),
                 plan.cluster.rows, plan.fetch_ahead);
}

void encode_descriptors(Descriptors& descriptors, const Gpu& gpu, const Problem& problem,
                        int groups, const Plan& plan, bool rows_are_known) {
  descriptors.describe(problem, suits_tma_store(problem, plan.shape()));
  if (problem.k > 0) encode_weights(descriptors, gpu, problem, groups, plan);
  if (problem.k > 0 && !problem.gather.is_used()) {
    encode_operand(descriptors.token_maps, descriptors.token_boxes, gpu,
                   operand_geometry(problem.tokens, groups, problem.m, problem.k),
                   problem.tokens.dtype, token_heights(problem, plan.tiling(), rows_are_known),
                   plan.cluster.cols, plan.fetch_ahead);
  }
  if (descriptors.has_output_map) {
    gpu.encode(descriptors.output_map, output_geometry(problem, groups),
               problem.output.values.dtype, kWarpRows, /*fetch_ahead=*/false);
  }
}

}  // namespace octile::detail
