// Ordering between kernels, and between the CTAs of a cluster.
#pragma once

#include <cuda/ptx>

#include "sm90/warp.cuh"

namespace octile::detail {

/// Under dependent launch, nothing that the previous kernel may touch can be used before this.
OCTILE_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// The next kernel may start once every CTA has said so. Its own wait still covers all our writes.
/// A GEMM never says so before its own wait, so the next may rely on all kernels before it.
/// `pdl` is `LaunchOptions::pdl`, which every kernel gets as its last argument.
OCTILE_DEVICE void let_next_kernel_start(bool pdl) {
  if (pdl) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

OCTILE_DEVICE int cluster_rank() { return static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank()); }
OCTILE_DEVICE int cluster_index() { return static_cast<int>(cuda::ptx::get_sreg_clusterid_x()); }
OCTILE_DEVICE int cluster_count() { return static_cast<int>(cuda::ptx::get_sreg_nclusterid_x()); }

/// Relaxed, because a releasing arrival costs a GPU-wide fence. It publishes only what was fenced
/// beforehand, or says that reads whose values have been used are over.
OCTILE_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
OCTILE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// A barrier that orders only shared memory, and so needs no GPU-wide fence either.
OCTILE_DEVICE void publish_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  __syncwarp();
  cluster_arrive();
  cluster_wait();
}

/// The address of the same shared variable in another CTA of the cluster.
OCTILE_DEVICE uint32_t address_in_cta(const void* pointer, int rank) {
  uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

OCTILE_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
OCTILE_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

}  // namespace octile::detail
