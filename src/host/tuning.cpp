#include "host/tuning.h"

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "host/files.h"
#include "host/gpu.h"
#include "host/sources.h"
#include "octile/error.h"
#include "octile/info.h"

namespace octile::detail {
namespace {

namespace fs = std::filesystem;

fs::path tuning_folder() {
  if (const char* chosen = std::getenv("OCTILE_TUNING_DIR")) return chosen;
  for (const auto& [variable, below] :
       {std::pair{"XDG_CACHE_HOME", "octile"}, std::pair{"HOME", ".cache/octile"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && root[0] == '/') return fs::path(root) / below;
  }
  return {};
}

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

fs::path file_name(const TableOwner& owner) { return owner.device + '-' + owner.build + ".plans"; }

fs::path cubin_name(const std::string& sum) { return sum + ".cubin"; }

/// This build's table, or failing that another build's, which then gets reported as stale.
std::optional<fs::path> find_table(const fs::path& folder, const TableOwner& owner) {
  std::error_code error;
  if (fs::exists(folder / file_name(owner), error)) return folder / file_name(owner);
  for (fs::directory_iterator file(folder, error); file != end(file); file.increment(error)) {
    const fs::path& path = file->path();
    if (path.extension() == ".plans" && path.filename().string().starts_with(owner.device + '-')) {
      return path;
    }
  }
  return std::nullopt;
}

const void* load_on_gpu(int device, const std::string& cubin) {
  try {
    return Gpu(device).load_gemm(cubin.data());
  } catch (const Error& error) {
    throw Error(std::string("was refused (") + error.what() + ')');
  }
}

/// What this process has read.
struct Memory {
  std::mutex mutex;
  bool enabled = true;
  std::map<int, TuningTable> tables;                           // by device
  std::map<std::pair<int, std::string>, const void*> kernels;  // by device and checksum
  std::set<std::string> reported;

  void report(const std::string& fault) {
    if (fault.empty() || !reported.insert(fault).second) return;
    std::fprintf(stderr, "octile: %s, so it is passed over; tune again, or empty the folder\n",
                 fault.c_str());
  }

  void load_kernel(int device, const std::string& sum) {
    const void*& kernel = kernels[{device, sum}];
    if (sum.empty() || kernel != nullptr) return;
    const fs::path path = tuning_folder() / cubin_name(sum);
    try {
      const std::string cubin = read_file(path);
      // The driver takes no length, and trusts what it is given.
      if (checksum(cubin) != sum) throw Error("is damaged");
      if (device >= 0) kernel = load_on_gpu(device, cubin);
    } catch (const Error& error) {
      report(path.string() + ' ' + error.what());
    }
  }

  const TuningTable& table(int device) {
    if (!tables.contains(device)) {
      // Most processes have no folder, and need not wait for the device's name.
      std::error_code error;
      StoredTable stored = fs::exists(tuning_folder(), error) ? read_table(device) : StoredTable{};
      report(stored.fault);
      for (const TunedPlan& entry : stored.table.entries()) load_kernel(device, entry.cubin);
      tables[device] = std::move(stored.table);
    }
    return tables[device];
  }

  void forget() {
    tables.clear();
    ++tuning_epoch;
  }
};

Memory& memory() {
  static Memory& instance = *new Memory;  // other threads may still be planning at exit
  return instance;
}

}  // namespace

StoredTable read_table(int device) {
  const fs::path folder = tuning_folder();
  if (folder.empty()) return {};
  const TableOwner owner = owner_of(device);
  StoredTable stored{.path = folder / file_name(owner)};
  if (const std::optional<fs::path> found = find_table(folder, owner)) {
    try {
      stored.table = TuningTable::parse(read_file(*found), owner);
    } catch (const Error& error) {
      stored.fault = found->string() + ' ' + error.what();
    }
  }
  return stored;
}

void save_tuned(const PlanRequest& request, const Plan& plan, std::string_view cubin) {
  const TableOwner owner = owner_of(request.hardware.device);
  const FolderLock folder(tuning_folder());
  TuningTable table = read_table(request.hardware.device).table;
  const TunedPlan entry{request, plan, cubin.empty() ? "" : checksum(cubin)};
  if (!cubin.empty()) folder.replace(cubin_name(entry.cubin), cubin);
  table.add(entry);
  folder.replace(file_name(owner), table.text(owner));

  const std::scoped_lock lock(memory().mutex);
  memory().forget();
}

std::optional<Choice> tuned_choice(const PlanRequest& request) {
  const std::scoped_lock lock(memory().mutex);
  if (!memory().enabled) return std::nullopt;
  const int device = request.hardware.device;
  const TunedPlan* entry = memory().table(device).find(request);
  if (entry == nullptr) return std::nullopt;
  return Choice{entry->plan, memory().kernels[{device, entry->cubin}]};
}

bool use_tuning(bool enabled) {
  const std::scoped_lock lock(memory().mutex);
  memory().forget();
  return std::exchange(memory().enabled, enabled);
}

}  // namespace octile::detail
