// mbarriers, and the stores between CTAs that signal them.
#pragma once

#include <cuda/ptx>

#include "sm90/grid.cuh"
#include "sm90/shared_memory.h"

namespace octile::detail {

OCTILE_DEVICE void init(Barrier& barrier, int arrivals) {
  cuda::ptx::mbarrier_init(&barrier.state, static_cast<uint32_t>(arrivals));
}

/// Makes this thread's `init` calls visible to all who pass the next cluster barrier.
OCTILE_DEVICE void fence_barrier_inits() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

/// Every thread that wrote shared memory calls this before TMA or a wgmma is told to read it.
OCTILE_DEVICE void fence_shared_for_async_reads() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

OCTILE_DEVICE void arrive(Barrier& barrier) { cuda::ptx::mbarrier_arrive(&barrier.state); }

/// Arrives at an address from `address_in_cta`. It says "I have finished reading", and publishes no
/// writes, so it does without the GPU-wide fence of a cluster-scope release.
OCTILE_DEVICE void arrive_remote(uint32_t barrier_address) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier_address) : "memory");
}

/// Arrives, and holds the phase open until copies have also delivered `bytes`.
OCTILE_DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                       cuda::ptx::space_shared, &barrier.state,
                                       static_cast<uint32_t>(bytes));
}

/// Whether the phase with this parity is over. It never blocks.
OCTILE_DEVICE bool has_passed(Barrier& barrier, uint32_t parity) {
  return cuda::ptx::mbarrier_test_wait_parity(&barrier.state, parity);
}

template <class Attempt>
OCTILE_DEVICE void repeat_until(Attempt succeeded) {
#ifdef OCTILE_WATCHDOG
  // The timer's upper half ticks every 4.3 seconds, and takes one register to remember.
  const uint32_t start = cuda::ptx::get_sreg_globaltimer_hi();
  while (!succeeded()) {
    if (cuda::ptx::get_sreg_globaltimer_hi() - start > 1) __trap();
  }
#else
  while (!succeeded()) {
  }
#endif
}

OCTILE_DEVICE void wait(Barrier& barrier, uint32_t parity) {
  // A long limit keeps waiting warps asleep, and out of the way of those that have work.
  constexpr uint32_t kSleepLimitNs = 10'000'000;
  repeat_until(
      [&] { return cuda::ptx::mbarrier_try_wait_parity(&barrier.state, parity, kSleepLimitNs); });
}

/// The same, for a phase that other CTAs' stores complete.
OCTILE_DEVICE void wait_for_cluster(Barrier& barrier, uint32_t parity) {
  repeat_until([&] {
    return cuda::ptx::mbarrier_try_wait_parity(cuda::ptx::sem_acquire, cuda::ptx::scope_cluster,
                                               &barrier.state, parity);
  });
}

/// Stores into another CTA's shared memory, and counts the 16 bytes on a barrier there.
OCTILE_DEVICE void store_remote(uint32_t address, float4 values, uint32_t barrier_address) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
      "[%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(address), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w),
        "r"(barrier_address)
      : "memory");
}

/// The same for 8 bytes.
OCTILE_DEVICE void store_remote(uint32_t address, float2 values, uint32_t barrier_address) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
      :
      : "r"(address), "f"(values.x), "f"(values.y), "r"(barrier_address)
      : "memory");
}

}  // namespace octile::detail
