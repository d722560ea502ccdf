// Asynchronous copies of 16 bytes into shared memory, for rows that no box of TMA's can describe.
#pragma once

#include "sm90/barrier.cuh"

namespace octile::detail {

inline constexpr int kCopyBytes = 16;

/// Writes zeros, and reads nothing, if `is_absent`.
OCTILE_DEVICE void start_copy(uint32_t shared, const void* global, bool is_absent) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
      :
      : "r"(shared), "l"(global), "r"(static_cast<int>(is_absent))
      : "memory");
}

/// Reads only the first `bytes`, and writes zeros after them.
OCTILE_DEVICE void start_partial_copy(uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared), "l"(global), "r"(bytes)
               : "memory");
}

/// Arrives once all the copies that this thread has started have landed.
OCTILE_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

OCTILE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace octile::detail
