// Scratch memory from the allocator of the caller's framework, for the length of a call.
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstddef>
#include <span>

#include "octile/tensor.h"

namespace octile::detail {

/// torch lends tvm-ffi its allocator, which reuses memory in the order of the current stream. So
/// the memory may go back as soon as the kernels are launched.
class BorrowedScratch {
 public:
  BorrowedScratch() = default;
  BorrowedScratch(const BorrowedScratch&) = delete;
  BorrowedScratch& operator=(const BorrowedScratch&) = delete;
  ~BorrowedScratch() {
    if (tensor_ != nullptr) TVMFFIObjectDecRef(tensor_);
  }

  /// Empty if that fails. Python then allocates, and raises its framework's own error.
  std::span<std::byte> borrow(Device device, size_t bytes) {
    auto size = static_cast<int64_t>(bytes);
    DLTensor prototype{
        .device = {kDLCUDA, device.index}, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
    if (TVMFFIEnvGetDLPackManagedTensorAllocator() == nullptr) return {};
    if (TVMFFIEnvTensorAlloc(&prototype, &tensor_) != 0) {
      TVMFFIErrorMoveFromRaised(&tensor_);  // so that the error is dropped
      return {};
    }
    return {static_cast<std::byte*>(TVMFFITensorGetDLTensorPtr(tensor_)->data), bytes};
  }

 private:
  TVMFFIObjectHandle tensor_ = nullptr;
};

}  // namespace octile::detail
