// Compiles one shard of the kernel table.
#include "gemm/sm90/kernels.h"

#include <utility>

#include "gemm/sm90/kernel/gemm_kernel.cuh"

namespace octile::detail {
namespace {

template <int kKernel>
CompiledKernel register_line() noexcept {
  CompiledKernel line{register_kernel(gemm_kernel<Config<kKernel>>, SharedMemory::kDynamic)};
  if constexpr (kKernels[kKernel].has_one_tile_form())
    line.one_tile = register_kernel(gemm_kernel<OneTileConfig<kKernel>>, SharedMemory::kDynamic);
  if constexpr (kKernels[kKernel].has_gathering_form())
    line.gathering = register_kernel(gemm_kernel<GatheringConfig<kKernel>>, SharedMemory::kDynamic);
  return line;
}

template <int... kPosition>
auto register_shard(std::integer_sequence<int, kPosition...> /*positions*/) noexcept {
  return std::array{register_line<OCTILE_SHARD + kPosition * kGemmShards>()...};
}

constexpr int kShardSize = ceil_div(kKernelCount - OCTILE_SHARD, kGemmShards);
const auto kShardKernels = register_shard(std::make_integer_sequence<int, kShardSize>{});

}  // namespace

template <int kShard>
CompiledKernel kernel_in_shard(int position) {
  return kShardKernels[position];
}
template CompiledKernel kernel_in_shard<OCTILE_SHARD>(int position);

}  // namespace octile::detail
