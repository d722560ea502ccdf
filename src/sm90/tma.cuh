// The tensor memory accelerator: boxes copied between global and shared memory.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "sm90/barrier.cuh"

namespace octile::detail {

/// L2 policies, as `createpolicy.fractional` encodes them.
enum class CachePolicy : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
};

/// The corner of a box in an operand.
struct BoxOrigin {
  int k;
  int row;
  int group;
};

OCTILE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Needed before using a map that a kernel wrote: TMA may have cached an older one at its address.
OCTILE_DEVICE void acquire_map(const CUtensorMap& map) {
  cuda::ptx::fence_proxy_tensormap_generic(cuda::ptx::sem_acquire, cuda::ptx::scope_gpu, &map,
                                           cuda::ptx::n32_t<sizeof(CUtensorMap)>{});
}

OCTILE_DEVICE void load_box(void* shared, const CUtensorMap& map, BoxOrigin origin, Barrier& full,
                            CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(shared_address(shared)), "l"(&map), "r"(origin.k), "r"(origin.row), "r"(origin.group),
        "r"(shared_address(&full)), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

/// Loads to the same place in several CTAs, and counts the bytes on the barrier of each.
OCTILE_DEVICE void multicast_box(void* shared, const CUtensorMap& map, BoxOrigin origin,
                                 Barrier& full, CachePolicy policy, uint16_t rank_mask) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
      :
      : "r"(shared_address(shared)), "l"(&map), "r"(origin.k), "r"(origin.row), "r"(origin.group),
        "r"(shared_address(&full)), "h"(rank_mask), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

OCTILE_DEVICE void prefetch_box(const CUtensorMap& map, BoxOrigin origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :
               : "l"(&map), "r"(origin.k), "r"(origin.row), "r"(origin.group)
               : "memory");
}

OCTILE_DEVICE void store_box(const CUtensorMap& map, const int (&origin)[4], const void* shared,
                             CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%0, {%1, %2, %3, %4}], [%5], %6;"
      :
      : "l"(&map), "r"(origin[0]), "r"(origin[1]), "r"(origin[2]), "r"(origin[3]),
        "r"(shared_address(shared)), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

OCTILE_DEVICE void add_box(const CUtensorMap& map, const int (&origin)[4], const void* shared) {
  cuda::ptx::cp_reduce_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared,
                                         cuda::ptx::op_add, &map, origin, shared);
}

OCTILE_DEVICE void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

/// Waits until TMA has read the boxes of all this thread's committed stores.
OCTILE_DEVICE void wait_for_box_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
}

/// Edits a draft of a map in shared memory.
struct MapEditor {
  CUtensorMap& map;

  OCTILE_DEVICE void set_address(const void* address) const {
    cuda::ptx::tensormap_replace_global_address(cuda::ptx::space_shared, &map,
                                                reinterpret_cast<uint64_t>(address));
  }
  template <int kDim>
  OCTILE_DEVICE void set_size(int size) const {
    cuda::ptx::tensormap_replace_global_dim(cuda::ptx::space_shared, &map, cuda::ptx::n32_t<kDim>{},
                                            size);
  }
  /// Dimension 0 is contiguous and has no stride.
  template <int kDim>
  OCTILE_DEVICE void set_stride(int64_t stride_bytes) const {
    cuda::ptx::tensormap_replace_global_stride(cuda::ptx::space_shared, &map,
                                               cuda::ptx::n32_t<kDim - 1>{}, stride_bytes);
  }
};

OCTILE_DEVICE void release_maps() {
  cuda::ptx::fence_proxy_tensormap_generic(cuda::ptx::sem_release, cuda::ptx::scope_gpu);
}

}  // namespace octile::detail
