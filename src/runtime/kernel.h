// How an operation makes its kernels known, so that they can be loaded before their first launch.
#pragma once

#include <vector>

#include "octile/dtype.h"

namespace octile::detail {

/// Every kernel takes a struct, and then `LaunchOptions::pdl`.
template <class Params>
struct Kernel {
  const void* function;
};

/// A kernel for each type of unquantized input.
template <class Params>
struct KernelPerType {
  Kernel<Params> bfloat16;
  Kernel<Params> float16;
  Kernel<Params> float32;

  Kernel<Params> operator[](DType dtype) const {
    return dtype == DType::kBFloat16 ? bfloat16 : dtype == DType::kFloat16 ? float16 : float32;
  }
};

enum class SharedMemory { kStatic, kDynamic };

struct RegisteredKernel {
  const void* function;
  SharedMemory shared_memory;
};

inline std::vector<RegisteredKernel>& registered_kernels() {
  static std::vector<RegisteredKernel> kernels;
  return kernels;
}

/// For the initializer of a constant at namespace scope. It makes no CUDA call.
template <class Params>
Kernel<Params> register_kernel(void (*function)(Params, bool),
                               SharedMemory shared_memory = SharedMemory::kStatic) noexcept {
  registered_kernels().push_back({reinterpret_cast<const void*>(function), shared_memory});
  return {registered_kernels().back().function};
}

}  // namespace octile::detail
