#include "runtime/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace octile::detail::cpu {
namespace {

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

void parallel_for(int64_t count, double operations, const std::function<void(int64_t)>& body) {
  constexpr double kOperationsPerThread = 4e6;
  const double threads = std::min({operations / kOperationsPerThread, static_cast<double>(count),
                                   static_cast<double>(usable_cores())});
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) body(i);
  };
  std::vector<std::future<void>> helpers;
  for (int i = 2; i <= threads; ++i) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace octile::detail::cpu
