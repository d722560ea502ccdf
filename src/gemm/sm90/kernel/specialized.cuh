// The GEMM kernel with a plan and sizes as constants. NVRTC compiles this, from a program that
// gemm/sm90/specialize.cpp writes.
#pragma once

// NVRTC has no standard library, so those headers are empty and libcu++ stands in.
#include <cuda/std/array>
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>
#include <cuda/std/utility>

namespace std {
using cuda::std::array, cuda::std::to_array;
using cuda::std::integer_sequence, cuda::std::make_integer_sequence;
}  // namespace std
using cuda::std::int32_t, cuda::std::int64_t, cuda::std::uintptr_t;
using cuda::std::uint8_t, cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t;

#include "gemm/sm90/kernel/gemm_kernel.cuh"

namespace octile::detail {

/// The size along which the tokens lie stays a parameter: K in a weight gradient, otherwise M.
template <class Constants>
struct SpecializedConfig : Config<Constants::kPlan.kernel> {
  OCTILE_DEVICE static Plan plan(const GemmParams& /*params*/) {
    constexpr Plan kPlan = Constants::kPlan;
    return kPlan;
  }

  OCTILE_DEVICE static SharedLayout shared(const GemmParams& /*params*/) {
    constexpr SharedLayout kShared = Constants::kPlan.shared();
    return kShared;
  }

  OCTILE_DEVICE static Groups groups(const GemmParams& params) {
    Groups groups = params.groups;
    groups.grouping = Constants::kGrouping;
    if (Constants::kGrouping == Grouping::kUniform) {
      groups.count = Constants::kGroups;
      groups.is_sorted = false;
    }
    groups.extent.cols = Constants::kExtent.cols;
    if (Constants::kIsWgrad) {
      groups.extent.rows = Constants::kExtent.rows;
    } else {
      groups.extent.k_blocks = Constants::kExtent.k_blocks;
    }
    return groups;
  }

  OCTILE_DEVICE static int k_blocks(const Tile& tile) {
    constexpr int kBlocks = Constants::kExtent.k_blocks;
    constexpr int kSplits = Constants::kPlan.cluster.k_splits;
    if (Constants::kIsWgrad || kBlocks % kSplits != 0) return uniform(tile.k_blocks);
    const bool may_be_empty =
        Constants::kGrouping != Grouping::kUniform && SpecializedConfig::kCanHalveTiles;
    return may_be_empty && uniform(tile.k_blocks) == 0 ? 0 : kBlocks / kSplits;
  }
};

}  // namespace octile::detail
