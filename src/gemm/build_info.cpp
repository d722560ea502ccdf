#include <cuda_runtime_api.h>

#include "gemm/core/kernel_table.h"
#include "octile/info.h"

namespace octile {

BuildInfo build_info() {
#ifdef OCTILE_WATCHDOG
  constexpr bool kWatchdog = true;
#else
  constexpr bool kWatchdog = false;
#endif
  return {OCTILE_VERSION,
          std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10),
          detail::kKernelCount, kWatchdog};
}

}  // namespace octile
