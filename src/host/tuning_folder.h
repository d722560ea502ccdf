// The tuning folder, which holds a table for each device and build, and the specialized kernels
// that they name. `device` is a GPU's ordinal, or -1 for the CPU.
#pragma once

#include <filesystem>

#include "host/tuning_table.h"

namespace octile::detail {

/// Empty if tuning is off. It need not exist.
std::filesystem::path tuning_folder();
std::filesystem::path cubin_path(const std::string& sum);

struct StoredTable : OwnedTable {
  std::filesystem::path path;
  std::string fault;  // why the file cannot be read, written to follow its name
};

/// Every file that is named like a table, of any device and build, oldest first.
std::vector<StoredTable> read_all_tables();

/// This build's entries for a device, and where to save more. That is never a file with a fault.
/// The path is empty if tuning is off.
StoredTable read_table(int device);

/// For a device without entries: names a file that seems to be meant for it, and says why that is
/// not used and what to do. Empty if there is no such file.
std::string explain_unused_table(int device);

/// Merges an entry into its device's table, whatever other processes are doing to it.
/// `cubin` is empty, or a kernel that is specialized for the entry.
void add_to_table(const PlanRequest& request, const Plan& plan, std::string_view cubin);

}  // namespace octile::detail
