// Writes a list's descriptors into scratch memory. It runs on the device because the addresses may
// exist only there.
#include "gemm/core/map_geometry.h"
#include "gemm/sm90/setup/kernels.h"
#include "gemm/sm90/setup/map_drafts.cuh"

namespace octile::detail {
namespace {

/// Takes a matrix's address from a device array, if there is one.
OCTILE_DEVICE void resolve(Matrix& matrix, const void* const* addresses, int index, int alignment) {
  if (addresses == nullptr || matrix.data == nullptr) return;
  matrix.data = const_cast<void*>(addresses[index]);
  if (matrix.data == nullptr || reinterpret_cast<uintptr_t>(matrix.data) % alignment != 0) __trap();
}

OCTILE_DEVICE void resolve(Problem& problem, const ListAddresses& addresses, int index) {
  resolve(problem.tokens, addresses.a, index, kTmaAlignment);
  resolve(problem.weights, addresses.b, index, kTmaAlignment);
  resolve(problem.output.values, addresses.out, index, kTmaAlignment);
  Matrix& token_scales = problem.token_scales.values;
  resolve(token_scales, addresses.a_scales, index, element_bytes(token_scales.dtype));
  for (Matrix* scales : {&problem.weight_scales.values, &problem.output.column_scales}) {
    resolve(*scales, addresses.b_scales, index, element_bytes(scales->dtype));
  }
}

OCTILE_DEVICE bool has_any(const ListAddresses& addresses) {
  const auto& [a, a_scales, b, b_scales, out] = addresses;
  return a || b || out || a_scales || b_scales;
}

template <int kCapacity>
OCTILE_DEVICE void set_geometries(CUtensorMap (&maps)[kCapacity], const MapGeometry& geometry) {
#pragma unroll 1
  for (CUtensorMap& map : maps) set_geometry(map, geometry);
}

template <int kCapacity>
__global__ void __launch_bounds__(kWarpSize)
    list_setup_kernel(const __grid_constant__ ListSetupParams<kCapacity> params, bool pdl) {
  __shared__ alignas(Descriptors) uint8_t draft_bytes[sizeof(Descriptors)];
  Descriptors& draft = *reinterpret_cast<Descriptors*>(draft_bytes);
  const ListSetupHeader& header = params.header;
  const int index = header.first + static_cast<int>(blockIdx.x);
  copy_as_warp(draft, header.blank);
  if (has_any(header.addresses)) wait_for_previous_kernel();

  if (lane_index() == 0) {
    auto [problem, has_output_map] = params.items[blockIdx.x];
    resolve(problem, header.addresses, index);
    draft.describe(problem, has_output_map);
    set_geometries(draft.token_maps, operand_geometry(problem.tokens, 1, problem.m, problem.k));
    set_geometries(draft.weight_maps, operand_geometry(problem.weights, 1, problem.n, problem.k));
    if (has_output_map) set_geometry(draft.output_map, output_geometry(problem, 1));
  }
  __syncwarp();
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  if (lane_index() == 0) header.extents[index] = params.items[blockIdx.x].problem.extent();
  copy_as_warp(header.descriptors[index], draft);
  release_maps();
}

}  // namespace

const Kernel<ListSetupParams<kShortListCapacity>> kShortListSetupKernel =
    register_kernel(list_setup_kernel<kShortListCapacity>);
const Kernel<ListSetupParams<kLongListCapacity>> kLongListSetupKernel =
    register_kernel(list_setup_kernel<kLongListCapacity>);

}  // namespace octile::detail
