// Compiles one shard of the kernel table.
#include "gemm/sm90/kernels.h"

#include <utility>

#include "gemm/sm90/kernel/gemm_kernel.cuh"

namespace octile::detail {
namespace {

template <int... kPosition>
auto register_shard(std::integer_sequence<int, kPosition...> /*positions*/) noexcept {
  return std::array{register_kernel(gemm_kernel<Config<OCTILE_SHARD + kPosition * kGemmShards>>,
                                    SharedMemory::kDynamic)...};
}

constexpr int kShardSize = ceil_div(kKernelCount - OCTILE_SHARD, kGemmShards);
const auto kShardKernels = register_shard(std::make_integer_sequence<int, kShardSize>{});

}  // namespace

template <int kShard>
Kernel<GemmParams> kernel_in_shard(int position) {
  return kShardKernels[position];
}
template Kernel<GemmParams> kernel_in_shard<OCTILE_SHARD>(int position);

}  // namespace octile::detail
