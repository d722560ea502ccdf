// The functions behind python/octile/_runtime/native.py: the build, its limits and the GPUs.
#include "octile/info.h"

#include "ffi/containers.h"
#include "gemm/check/products.h"
#include "octile/moe.h"

namespace octile::detail {
namespace {

Record describe_build() {
  const BuildInfo info = build_info();
  return {{"version", info.version},
          {"cuda_version", info.cuda_version},
          {"gemm_kernels", info.gemm_kernels},
          {"watchdog", info.watchdog}};
}

Record describe_limits() {
  return {{"max_rank", kMaxRank},
          {"max_extent", kMaxExtent},
          {"max_groups", kMaxGroups},
          {"max_top_k", kMaxTopK}};
}

/// How many rows of weights each activation takes for an output column.
Record describe_activations() {
  Record parts;
  for_each_activation([&](EpilogueKind kind, const Activation& activation) {
    parts.Set(activation.name, parts_of(kind));
  });
  return parts;
}

ffi::Array<Record> describe_gpus() {
  ffi::Array<Record> records;
  for (const GpuInfo& gpu : gpus()) {
    const std::string capability =
        std::to_string(gpu.compute_major) + '.' + std::to_string(gpu.compute_minor);
    records.push_back({{"name", gpu.name},
                       {"capability", capability},
                       {"sms", gpu.sm_count},
                       {"supported", gpu.supported}});
  }
  return records;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(build_info, describe_build)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(limits, describe_limits)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(activations, describe_activations)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(most_tiles, most_tiles)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gpus, describe_gpus)

}  // namespace octile::detail
