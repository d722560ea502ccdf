// The compiled GEMM kernels, one for each line of the kernel table.
#pragma once

#include "gemm/sm90/pipeline/params.h"
#include "runtime/kernel.h"

namespace octile::detail {

/// The table is compiled in shards, which the build makes in parallel. Shard s has lines s,
/// s + kGemmShards, and so on.
inline constexpr int kGemmShards = OCTILE_SHARDS;

struct CompiledKernel {
  Kernel<GemmParams> general;
  // If the line has these forms.
  Kernel<GemmParams> one_tile;
  Kernel<GemmParams> gathering;
};

template <int kShard>
CompiledKernel kernel_in_shard(int position);

}  // namespace octile::detail
