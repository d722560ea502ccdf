// A kernel drafts tensor maps in shared memory, from blank ones, and then copies them out.
#pragma once

#include "sm90/tensor_map.h"
#include "sm90/tma.cuh"

namespace octile::detail {

/// For one thread.
OCTILE_DEVICE void set_geometry(CUtensorMap& map, const MapGeometry& geometry) {
  const MapEditor editor{map};
  editor.set_address(geometry.address);
  editor.set_size<0>(geometry.sizes[0]);
  editor.set_size<1>(geometry.sizes[1]);
  editor.set_size<2>(geometry.sizes[2]);
  editor.set_stride<1>(geometry.stride_bytes[0]);
  editor.set_stride<2>(geometry.stride_bytes[1]);
}

template <class T>
OCTILE_DEVICE void copy_as_warp(T& to, const T& from) {
  static_assert(alignof(T) >= sizeof(uint4));
  for (unsigned i = lane_index(); i < sizeof(T) / sizeof(uint4); i += kWarpSize) {
    reinterpret_cast<uint4*>(&to)[i] = reinterpret_cast<const uint4*>(&from)[i];
  }
  __syncwarp();
}

}  // namespace octile::detail
