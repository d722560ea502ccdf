// Compiles one shard of the kernel table.
#include <utility>

#include "gemm/sm90/setup/kernels.h"
#include "gemm/sm90/kernel/gemm_kernel.cuh"

namespace octile::detail {
namespace {

template <int kShard, int... kPosition>
const void* entry(int position, std::integer_sequence<int, kPosition...> /*positions*/) {
  const std::array kernels{&gemm_kernel<Config<kShard + kPosition * kGemmShards>>...};
  return reinterpret_cast<const void*>(kernels[position]);
}

}  // namespace

template <int kShard>
const void* gemm_shard_entry(int position) {
  constexpr int kCount = ceil_div(kKernelCount - kShard, kGemmShards);
  return entry<kShard>(position, std::make_integer_sequence<int, kCount>{});
}
template const void* gemm_shard_entry<OCTILE_SHARD>(int position);

}  // namespace octile::detail
