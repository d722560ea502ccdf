// Routing values that the CPU can read, for the opt-in checks.
#pragma once

#include <vector>

#include "check/checker.h"
#include "check/overlap.h"
#include "runtime/gpu.h"

namespace octile::detail {

/// For a validated tensor. Copying it from a GPU waits for the stream.
class ValuesOnHost {
 public:
  ValuesOnHost(const TensorView& values, Stream stream) : view_(values) {
    view_.device = Device::cpu();
    if (!values.device.is_cuda() || is_empty(values)) return;
    const ByteRange range = byte_range(values);
    // Negative strides put some elements before the first.
    const intptr_t before = reinterpret_cast<intptr_t>(values.data) - range.begin;
    copy_.resize(range.end - range.begin);
    Gpu(values.device.index)
        .copy_to_host(copy_, static_cast<const std::byte*>(values.data) - before, stream);
    view_.data = copy_.data() + before;
  }
  ValuesOnHost(const ValuesOnHost&) = delete;
  ValuesOnHost& operator=(const ValuesOnHost&) = delete;

  [[nodiscard]] const TensorView& view() const { return view_; }

 private:
  TensorView view_;
  std::vector<std::byte> copy_;
};

}  // namespace octile::detail
