// What this build is.
#include "python/export.h"

namespace octile::detail {
namespace {

TVMFFIAny call_build_info(Positional& /*args*/) {
  const BuildInfo info = build_info();
  return result(record(info.version, info.cuda_version, info.gemm_kernels, info.watchdog));
}

TVMFFIAny call_gpus(Positional& /*args*/) {
  std::string text;
  for (const GpuInfo& gpu : gpus()) {
    text += record(gpu.name, gpu.compute_major, gpu.compute_minor, gpu.sm_count, gpu.supported);
  }
  return result(text);
}

}  // namespace
}  // namespace octile::detail

OCTILE_EXPORT(build_info)
OCTILE_EXPORT(gpus)
