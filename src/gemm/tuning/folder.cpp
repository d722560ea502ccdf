#include "gemm/tuning/folder.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <utility>

#include "gemm/tuning/files.h"
#include "octile/error.h"
#include "octile/info.h"
#include "runtime/sources.h"

namespace octile::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTableExtension = ".plans";

/// Cards of one model share a table. The name is fit for a file.
std::string device_name(int device) {
  if (device < 0) return "cpu";
  const GpuInfo gpu = gpus().at(device);
  std::string name = gpu.name + ' ' + std::to_string(gpu.sm_count) + "SM";
  for (char& letter : name) {
    if (std::isalnum(static_cast<unsigned char>(letter)) == 0) letter = '_';
  }
  return name;
}

TableOwner owner_of(int device) { return {std::string(build_id()), device_name(device)}; }

/// How the names of an owner's files begin.
std::string stem(const TableOwner& owner) { return owner.device + '-' + owner.build; }

/// Oldest first.
std::vector<fs::path> table_paths(std::string_view prefix) {
  std::vector<std::pair<fs::file_time_type, fs::path>> dated;
  std::error_code error;
  for (fs::directory_iterator file(tuning_folder(), error); file != end(file);
       file.increment(error)) {
    const fs::path& path = file->path();
    if (path.extension() == kTableExtension && path.filename().string().starts_with(prefix)) {
      dated.emplace_back(fs::last_write_time(path, error), path);
    }
  }
  std::ranges::sort(dated);
  std::vector<fs::path> paths;
  paths.reserve(dated.size());
  for (const auto& [time, path] : dated) paths.push_back(path);
  return paths;
}

StoredTable read_table_file(const fs::path& path) {
  try {
    return {OwnedTable::parse(read_file(path)), path};
  } catch (const Error& error) {
    return {{}, path, error.what()};
  }
}

/// Whatever has the usual name could not be read, and is left as it is.
fs::path free_table_path(const TableOwner& owner) {
  const std::string start = tuning_folder() / stem(owner);
  fs::path path = start + kTableExtension;
  std::error_code error;
  for (int number = 2; fs::exists(fs::symlink_status(path, error)); ++number) {
    path = start + '-' + std::to_string(number) + kTableExtension;
  }
  return path;
}

}  // namespace

fs::path tuning_folder() {
  if (const char* chosen = std::getenv("OCTILE_TUNING_DIR")) return chosen;
  for (const auto& [variable, below] :
       {std::pair{"XDG_CACHE_HOME", "octile"}, std::pair{"HOME", ".cache/octile"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && root[0] == '/') return fs::path(root) / below;
  }
  return {};
}

fs::path cubin_path(const std::string& sum) { return tuning_folder() / (sum + ".cubin"); }

std::vector<StoredTable> read_all_tables() {
  std::vector<StoredTable> tables;
  for (const fs::path& path : table_paths("")) tables.push_back(read_table_file(path));
  return tables;
}

StoredTable read_table(int device) {
  StoredTable merged{{owner_of(device)}};
  if (tuning_folder().empty()) return merged;
  // There are several if a damaged table was repaired after tuning had begun another.
  for (const fs::path& path : table_paths(stem(merged.owner))) {
    StoredTable stored = read_table_file(path);
    if (stored.owner != merged.owner) continue;
    if (merged.path.empty()) {
      merged = std::move(stored);
    } else {
      for (const TunedPlan& entry : stored.table.entries()) merged.table.add(entry);
      merged.path = path;
    }
  }
  if (merged.path.empty()) merged.path = free_table_path(merged.owner);
  return merged;
}

std::string explain_unused_table(int device) {
  const TableOwner owner = owner_of(device);
  const std::vector<fs::path> paths = table_paths(owner.device + '-');
  if (paths.empty()) return "";
  const StoredTable newest = read_table_file(paths.back());
  const auto explain = [&](const std::string& reason, const char* way_out) {
    return printable(newest.path) + ' ' + reason + ", so it is passed over; " + way_out;
  };
  if (!newest.fault.empty()) return explain(newest.fault, "tune again, or remove it");
  if (newest.owner.device != owner.device) {
    return explain("was made on another device", "tune again, or remove it");
  }
  return explain(newest.owner == owner ? "was renamed" : "was made by another build of Octile",
                 "`octile tune --again` tunes its shapes again");
}

void add_to_table(const PlanRequest& request, const Plan& plan, std::string_view cubin) {
  const int device = request.hardware.device;
  const FileLock lock(tuning_folder() / (stem(owner_of(device)) + ".lock"));
  StoredTable stored = read_table(device);
  const TunedPlan entry{request, plan, cubin.empty() ? "" : checksum(cubin)};
  if (!cubin.empty()) replace_file(cubin_path(entry.cubin), cubin);
  stored.table.add(entry);
  replace_file(stored.path, stored.text());
}

}  // namespace octile::detail
