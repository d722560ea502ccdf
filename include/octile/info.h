// What this build is, and what it can run on.
#pragma once

#include <string>
#include <vector>

namespace octile {

struct BuildInfo {
  std::string version;
  std::string cuda_version;
  int gemm_kernels = 0;
  /// Whether a barrier wait that takes too long traps, as in debug builds.
  bool watchdog = false;
};

struct GpuInfo {
  std::string name;
  int compute_major = 0;
  int compute_minor = 0;
  int sm_count = 0;
  bool supported = false;
};

BuildInfo build_info();

/// The visible GPUs by ordinal. Empty when there is no driver.
std::vector<GpuInfo> gpus();

}  // namespace octile
