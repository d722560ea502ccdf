// A kernel that is as awkward a predecessor as dependent launch allows.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

namespace octile::test {

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

/// Lets the stream's next kernel start at once, and only makes the copies 20 ms later.
cudaError_t copy_late(std::span<const Copy> copies, cudaStream_t stream);

/// Copies without waiting for the stream's previous kernel: the mistake that the tests look for.
cudaError_t copy_without_waiting(const Copy& copy, cudaStream_t stream);

}  // namespace octile::test
