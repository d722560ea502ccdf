// How an operation makes its kernels known, so that they can be loaded before their first launch.
#pragma once

#include <deque>

#include "octile/dtype.h"

namespace octile::detail {

enum class SharedMemory { kStatic, kDynamic };

struct RegisteredKernel {
  const void* function;
  SharedMemory shared_memory;
  /// The driver's name for it on every device, once one has been used.
  const void* handle = nullptr;
};

/// Every kernel takes a struct, and then `LaunchOptions::pdl`.
template <class Params>
struct Kernel {
  const RegisteredKernel* entry;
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

inline std::deque<RegisteredKernel>& registered_kernels() {
  static auto& kernels = *new std::deque<RegisteredKernel>;  // other threads may launch at exit
  return kernels;
}

/// For the initializer of a constant at namespace scope. It makes no CUDA call.
template <class Params>
Kernel<Params> register_kernel(void (*function)(Params, bool),
                               SharedMemory shared_memory = SharedMemory::kStatic) noexcept {
  registered_kernels().push_back({reinterpret_cast<const void*>(function), shared_memory});
  return {&registered_kernels().back()};
}

}  // namespace octile::detail
