// Changes an accumulator while a wgmma is in flight, so ptxas has to wait after each one.
#include <cstdint>

__global__ void multiply(float4* out, uint64_t descriptor, int steps) {
  float4 sums = *out;
  asm volatile("wgmma.fence.sync.aligned;");
  for (int step = 0; step < steps; ++step) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, %4, %4, 1, 1, 1;"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "l"(descriptor));
    sums.x *= 3.0F;
  }
  asm volatile("wgmma.commit_group.sync.aligned;");
  asm volatile("wgmma.wait_group.sync.aligned 0;");
  *out = sums;
}
