// Writes a list's bindings into scratch memory. It runs on the device because the addresses may
// exist only there.
#include "core/map_geometry.h"
#include "kernels/entries.h"
#include "sm90/tma.cuh"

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

OCTILE_DEVICE void set_geometry(CUtensorMap& map, const MapGeometry& geometry) {
  const MapEditor editor{map};
  editor.set_address(geometry.address);
  editor.set_size<0>(geometry.sizes[0]);
  editor.set_size<1>(geometry.sizes[1]);
  editor.set_size<2>(geometry.sizes[2]);
  editor.set_stride<1>(geometry.stride_bytes[0]);
  editor.set_stride<2>(geometry.stride_bytes[1]);
}

template <int kRungs>
OCTILE_DEVICE void set_geometry(CUtensorMap (&maps)[kRungs], const MapGeometry& geometry) {
#pragma unroll 1
  for (CUtensorMap& map : maps) set_geometry(map, geometry);
}

OCTILE_DEVICE void copy_as_warp(Binding& to, const Binding& from) {
  for (unsigned i = lane_index(); i < sizeof(Binding) / sizeof(uint4); i += kWarpSize) {
    reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  }
  __syncwarp();
}

template <int kCapacity>
__global__ void __launch_bounds__(kWarpSize)
    list_setup_kernel(const __grid_constant__ ListSetupParams<kCapacity> params, bool pdl) {
  __shared__ alignas(Binding) uint8_t draft_bytes[sizeof(Binding)];
  Binding& draft = *reinterpret_cast<Binding*>(draft_bytes);
  const ListSetupHeader& header = params.header;
  const int index = header.first + static_cast<int>(blockIdx.x);
  copy_as_warp(draft, header.blank);
  if (has_any(header.addresses)) wait_for_previous_kernel();

  if (lane_index() == 0) {
    auto [problem, has_output_map] = params.items[blockIdx.x];
    resolve(problem, header.addresses, index);
    draft.describe(problem, has_output_map);
    set_geometry(draft.token_maps, operand_geometry(problem.tokens, 1, problem.m, problem.k));
    set_geometry(draft.weight_maps, operand_geometry(problem.weights, 1, problem.n, problem.k));
    if (has_output_map) set_geometry(draft.output_map, output_geometry(problem, 1));
  }
  __syncwarp();
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  if (lane_index() == 0) header.extents[index] = params.items[blockIdx.x].problem.extent();
  copy_as_warp(header.bindings[index], draft);
  release_maps();
}

}  // namespace

template <int kCapacity>
const void* list_setup_entry() {
  return reinterpret_cast<const void*>(list_setup_kernel<kCapacity>);
}
template const void* list_setup_entry<kShortListCapacity>();
template const void* list_setup_entry<kLongListCapacity>();

}  // namespace octile::detail
