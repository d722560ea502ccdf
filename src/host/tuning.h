// This process's use of the tuning folder.
#pragma once

#include <atomic>
#include <optional>
#include <string_view>

#include "host/planner.h"

namespace octile::detail {

/// Adds an entry to its device's table, and has every thread use it.
/// `cubin` is empty, or a kernel that is specialized for the entry.
void save_tuned(const PlanRequest& request, const Plan& plan, std::string_view cubin);

/// A device's first call reads its table and loads its kernels, so that no later call has to.
/// Faults are reported on stderr.
std::optional<Choice> tuned_choice(const PlanRequest& request);

/// Makes every thread forget its plans and the tables. Returns the previous setting.
bool use_tuning(bool enabled);

/// Grows whenever cached plans go out of date.
inline std::atomic<int> tuning_epoch;

}  // namespace octile::detail
