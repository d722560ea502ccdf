// Instructions that a warp or a warpgroup executes together.
#pragma once

#include <cuda_runtime.h>

#include <cuda/ptx>

#include "core/portable.h"

#define OCTILE_DEVICE __device__ __forceinline__

namespace octile::detail {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

OCTILE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

OCTILE_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// Tells the compiler that all lanes hold this value, so it may use the uniform registers from
/// which wgmma and TMA take their operands.
template <class T>
OCTILE_DEVICE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

/// Keeps a value in a register. ptxas would sooner work it out again from the thread's index, in
/// the middle of a loop.
OCTILE_DEVICE int opaque(int value) { return __shfl_sync(kAllLanes, value, lane_index()); }

/// All lanes must call this together.
OCTILE_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

OCTILE_DEVICE int warp_sum(int value) {
  return static_cast<int>(__reduce_add_sync(kAllLanes, static_cast<unsigned>(value)));
}

/// Unlike `fmaxf`, it does not lose a NaN.
OCTILE_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// One instruction each. CUDA's intrinsics add several, to serve subnormal numbers.
struct QuickMath {
  OCTILE_DEVICE static float exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
  OCTILE_DEVICE static float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
};

/// True on one lane, the same one every time.
OCTILE_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// The same value in another register. A vector store ties its operands to consecutive registers,
/// and sums tied like that share their banks with the dot products, which slows the mainloop.
OCTILE_DEVICE float detached(float value) {
  asm volatile("add.f32 %0, %0, 0f80000000;" : "+f"(value));
  return value;
}

template <int kRegisters>
OCTILE_DEVICE void shrink_warpgroup_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
OCTILE_DEVICE void grow_warpgroup_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Stores four 8x8 matrices of 16-bit values.
/// Lane i gives the address of row i % 8 of matrix i / 8.
OCTILE_DEVICE void store_matrices(void* row, uint4 fragments) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(fragments.x), "r"(fragments.y), "r"(fragments.z),
                 "r"(fragments.w)
               : "memory");
}

/// A barrier for the CTA's first `kThreads` threads.
template <int kThreads>
OCTILE_DEVICE void sync_first_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

/// A barrier for all `kThreads` threads of the CTA, which its warps may reach in different places.
template <int kThreads>
OCTILE_DEVICE void sync_roles() {
  asm volatile("barrier.sync 2, %0;" ::"n"(kThreads) : "memory");
}

/// The reverse of `store_matrices`.
OCTILE_DEVICE uint4 load_matrices(const void* row) {
  uint4 fragments;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments.x), "=r"(fragments.y), "=r"(fragments.z), "=r"(fragments.w)
               : "r"(shared_address(row))
               : "memory");
  return fragments;
}

/// For a whole warp. It keeps a steady beat, however late one sleep ends.
class Timer {
 public:
  OCTILE_DEVICE Timer() : due_(now()) {}

  OCTILE_DEVICE void sleep_for_further(int cycles) {
    due_ += cycles;
    while (static_cast<int>(now() - due_) < 0) __nanosleep(20);
  }

 private:
  OCTILE_DEVICE static uint32_t now() { return uniform(cuda::ptx::get_sreg_clock()); }

  uint32_t due_;
};

/// The GPU's counterpart of SingleLane.
struct WarpLanes {
  static constexpr int kCount = kWarpSize;

  OCTILE_DEVICE static int index() { return lane_index(); }
  OCTILE_DEVICE static int sum(int value) { return warp_sum(value); }
  OCTILE_DEVICE static unsigned union_of(unsigned bits) {
    return __reduce_or_sync(kAllLanes, bits);
  }
  OCTILE_DEVICE static int running_sum(int value) {
    for (int step = 1; step < kCount; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, value, step);
      if (index() >= step) value += earlier;
    }
    return value;
  }
  OCTILE_DEVICE static int running_max(int value) {
    // Sound offsets ascend already.
    if (__all_sync(kAllLanes, value >= __shfl_up_sync(kAllLanes, value, 1))) return value;
    for (int step = 1; step < kCount; step *= 2) {
      value = greater(value, __shfl_up_sync(kAllLanes, value, step));
    }
    return value;
  }
  OCTILE_DEVICE static int from_previous(int value, int first) {
    const int previous = __shfl_up_sync(kAllLanes, value, 1);
    return index() == 0 ? first : previous;
  }
  OCTILE_DEVICE static int from_last(int value) {
    return __shfl_sync(kAllLanes, value, kCount - 1);
  }
  OCTILE_DEVICE static int from_one(int value, bool is_chosen) {
    return warp_sum(is_chosen ? value : 0);
  }
};

}  // namespace octile::detail
