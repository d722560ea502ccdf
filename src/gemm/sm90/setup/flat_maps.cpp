#include "gemm/sm90/setup/flat_maps.h"

#include "gemm/core/map_geometry.h"

namespace octile::detail {
namespace {

/// An operand's maps take the place of its padded copy, and so need no memory of their own.
bool can_have_maps(const Unflattening& job, int boxes) {
  const int64_t map_bytes = int64_t{job.groups.count} * boxes * int64_t{sizeof(CUtensorMap)};
  return tma_can_address(job.flat, 1) && 0 < boxes && boxes <= BlankMaps::kCapacity &&
         map_bytes <= job.rows * job.padded.row_stride;
}

template <int kCapacity>
BlankMaps blank_maps(const Gpu& gpu, const Unflattening& job, const BoxHeights<kCapacity>& boxes,
                     const Plan& plan) {
  const Matrix blank{job.padded.data, 0, kBlankSide, 1, job.padded.dtype};
  BlankMaps blanks{.count = boxes.count};
  for (int box = 0; box < boxes.count; ++box) {
    gpu.encode(blanks.maps[box], operand_geometry(blank, 1, kBlankSide, kBlankSide), blank.dtype,
               boxes.box_rows[box], plan.fetch_ahead);
  }
  return blanks;
}

}  // namespace

FlatMaps plan_flat_maps(UnflattenParams& setup, const Gpu& gpu, const Descriptors& padded,
                        const Plan& plan) {
  const auto& [tokens, weights] = setup.operands;
  if (!reads_flat_groups(plan.shape()) || !can_have_maps(tokens, padded.token_boxes.count) ||
      !can_have_maps(weights, padded.weight_boxes.count)) {
    return {};
  }
  setup.blanks[0] = blank_maps(gpu, tokens, padded.token_boxes, plan);
  setup.blanks[1] = blank_maps(gpu, weights, padded.weight_boxes, plan);
  return {static_cast<const CUtensorMap*>(tokens.padded.data),
          static_cast<const CUtensorMap*>(weights.padded.data), tokens.total_k};
}

}  // namespace octile::detail
