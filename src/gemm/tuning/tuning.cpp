#include "gemm/tuning/tuning.h"

#include <cstdio>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "gemm/tuning/files.h"
#include "gemm/tuning/folder.h"
#include "octile/error.h"
#include "runtime/gpu.h"

namespace octile::detail {
namespace {

namespace fs = std::filesystem;

const void* load_on_gpu(int device, const std::string& cubin) {
  try {
    return Gpu(device).load_cubin(cubin.data());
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

  void report(const std::string& message) {
    if (message.empty() || !reported.insert(message).second) return;
    std::fprintf(stderr, "octile: %s\n", message.c_str());
  }

  void load_kernel(int device, const std::string& sum) {
    const void*& kernel = kernels[{device, sum}];
    if (sum.empty() || kernel != nullptr) return;
    const fs::path path = cubin_path(sum);
    try {
      const std::string cubin = read_file(path);
      // The driver takes no length, and trusts what it is given.
      if (checksum(cubin) != sum) throw Error("is damaged");
      if (device >= 0) kernel = load_on_gpu(device, cubin);
    } catch (const Error& error) {
      report(printable(path) + ' ' + error.what() +
             ", so it is passed over; `octile tune --again` compiles it again");
    }
  }

  const TuningTable& table(int device) {
    const auto [found, is_new] = tables.try_emplace(device);
    TuningTable& table = found->second;
    // Most processes have no folder, and need not wait for the device's name.
    if (std::error_code error; is_new && fs::exists(tuning_folder(), error)) {
      table = read_table(device).table;
      if (table.entries().empty()) report(explain_unused_table(device));
      for (const TunedPlan& entry : table.entries()) load_kernel(device, entry.cubin);
    }
    return table;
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

void save_tuned(const PlanRequest& request, const Plan& plan, std::string_view cubin) {
  add_to_table(request, plan, cubin);
  const std::scoped_lock lock(memory().mutex);
  memory().forget();
}

std::optional<SelectedPlan> tuned_plan(const PlanRequest& request) {
  const std::scoped_lock lock(memory().mutex);
  if (!memory().enabled) return std::nullopt;
  const int device = request.hardware.device;
  const TunedPlan* entry = memory().table(device).find(request);
  if (entry == nullptr) return std::nullopt;
  return SelectedPlan{entry->plan, memory().kernels[{device, entry->cubin}]};
}

bool use_tuning(bool enabled) {
  const std::scoped_lock lock(memory().mutex);
  memory().forget();
  return std::exchange(memory().enabled, enabled);
}

}  // namespace octile::detail
