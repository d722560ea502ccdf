// What the planner knows about a GPU, or about the part of one that a stream has.
#pragma once

#include <algorithm>
#include <array>

#include "core/plan.h"

namespace octile::detail {

struct Hardware {
  /// Each resident CTA also takes 1 KB that the system reserves.
  static constexpr int kSharedBytesPerSm = 228 * 1024;
  static constexpr int kReservedSharedBytes = 1024;

  int sms = 0;
  /// By cluster size: how many clusters run at once, at one CTA to an SM. A cluster must fit in one
  /// GPC, so large ones leave SMs unused.
  std::array<int, kMaxClusterSize + 1> clusters{};
  int memory_gb_per_s = 0;
  int device = -1;          // the GPU's ordinal, or -1 for the CPU back end
  bool is_partial = false;  // whether the GPU has more SMs than these

  [[nodiscard]] int largest_cluster() const {
    int size = kMaxClusterSize;
    while (clusters[size] == 0) --size;
    return size;
  }

  static constexpr int shared_bytes_per_cta(int ctas_per_sm) {
    return kSharedBytesPerSm / ctas_per_sm - kReservedSharedBytes;
  }
  static int ctas_that_fit(const Plan& plan) {
    const int resident_bytes = plan.shared().total_bytes + kReservedSharedBytes;
    return std::min(plan.shape().ctas_per_sm, kSharedBytesPerSm / resident_bytes);
  }
  friend bool operator==(const Hardware&, const Hardware&) = default;
};

/// The CPU back end plans for an H100 SXM, so that it runs the same plans.
inline constexpr Hardware kNominalHardware{132, {0, 132, 66, 39, 30, 22, 17, 15, 15}, 3352};

}  // namespace octile::detail
