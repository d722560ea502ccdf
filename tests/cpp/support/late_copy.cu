#include <algorithm>
#include <cuda/ptx>

#include "late_copy.h"

namespace octile::test {
namespace {

constexpr int kThreads = 256;

struct Copies {
  static constexpr size_t kCapacity = 8;
  Copy items[kCapacity];
};

__global__ void signal_then_copy(Copies copies, uint64_t delay_ns) {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  const uint64_t start = cuda::ptx::get_sreg_globaltimer();
  while (cuda::ptx::get_sreg_globaltimer() - start < delay_ns) __nanosleep(1000);
  asm volatile("" ::: "memory");
#pragma unroll
  for (const Copy& copy : copies.items) {
    for (size_t i = threadIdx.x; i < copy.bytes; i += kThreads) {
      static_cast<char*>(copy.to)[i] = static_cast<const char*>(copy.from)[i];
    }
  }
}

}  // namespace

cudaError_t copy_late(std::span<const Copy> copies, cudaStream_t stream) {
  constexpr uint64_t kDelayNs = 20'000'000;
  if (copies.size() > Copies::kCapacity) return cudaErrorInvalidValue;
  Copies argument{};
  std::copy(copies.begin(), copies.end(), argument.items);
  const cudaLaunchConfig_t config{1, kThreads, 0, stream};
  return cudaLaunchKernelEx(&config, signal_then_copy, argument, kDelayNs);
}

cudaError_t copy_without_waiting(const Copy& copy, cudaStream_t stream) {
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{1, kThreads, 0, stream, &early, 1};
  return cudaLaunchKernelEx(&config, signal_then_copy, Copies{{copy}}, uint64_t{0});
}

}  // namespace octile::test
