// The tuning folder, which holds a table for each device and build and the specialized kernels
// that they name, and this process's use of it.
#pragma once

#include <atomic>
#include <filesystem>
#include <optional>

#include "host/tuning_table.h"

namespace octile::detail {

struct StoredTable {
  std::filesystem::path path;  // empty if there is no tuning folder
  TuningTable table;           // empty if the file is absent or has a fault
  std::string fault;           // a file that is passed over, and why
};

/// `device` is a GPU's ordinal, or -1 for the CPU.
StoredTable read_table(int device);

/// Merges an entry into its device's table, whatever other processes are doing to it.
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
