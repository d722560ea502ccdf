// Carves up the caller's scratch memory.
#pragma once

#include <cstddef>
#include <span>

#include "check/checker.h"
#include "core/portable.h"

namespace octile::detail {

/// Hands out aligned pieces. Without memory it only adds up their sizes, so that a size query and
/// the call itself can run the same code.
class Scratch {
 public:
  static constexpr size_t kAlignment = 256;

  Scratch() = default;
  /// For memory that is known to be enough.
  explicit Scratch(void* memory) : base_(reinterpret_cast<uintptr_t>(memory)) {}

  /// Fails unless `memory` has `needed` bytes.
  Scratch(const Checker& check, std::span<std::byte> memory, size_t needed)
      : base_(reinterpret_cast<uintptr_t>(memory.data())) {
    if (needed > 0 && (memory.size() < needed || base_ == 0 || base_ % kAlignment != 0)) {
      check.fail("scratch has ", memory.size(), " bytes at ", static_cast<void*>(memory.data()),
                 "; it needs ", needed, " bytes of device memory, aligned to ", kAlignment);
    }
  }

  void* take(size_t bytes) {
    const size_t offset = used_;
    used_ += round_up(bytes, kAlignment);
    return reinterpret_cast<void*>(base_ + offset);  // NOLINT(performance-no-int-to-ptr)
  }

  [[nodiscard]] size_t used() const { return used_; }

 private:
  uintptr_t base_ = 0;
  size_t used_ = 0;
};

}  // namespace octile::detail
