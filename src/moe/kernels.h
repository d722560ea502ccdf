// The kernels before and after an expert layer's products, and their grids.
#pragma once

#include "moe/core/steps.h"
#include "octile/moe.h"
#include "runtime/hardware.h"
#include "runtime/kernel.h"

namespace octile::detail {

/// The grid for sorting many choices: a cluster for each kExpertsPerCluster, and one at least.
struct SortGrid {
  static constexpr int kThreads = 1024;
  static constexpr int kExpertsPerCluster = 256;
};
extern const Kernel<Sorting> kSortByExpertKernel;

/// A grid with a CTA for each piece of each token, and a thread for each Vec8.
struct TokenPieces {
  static constexpr int kThreads = 256;
  static constexpr int kCols = kThreads * kVecSize;
  static_assert(kThreads >= kMaxTopK);

  struct Position {
    int token;
    int col;
  };

  int tokens;
  int hidden;

  [[nodiscard]] constexpr int per_token() const { return greater(ceil_div(hidden, kCols), 1); }
  [[nodiscard]] constexpr int64_t count() const { return int64_t{tokens} * per_token(); }
  [[nodiscard]] constexpr Position locate(unsigned cta, unsigned thread) const {
    const unsigned token = cta / per_token();
    return {static_cast<int>(token),
            static_cast<int>((cta - token * per_token()) * kCols + thread * kVecSize)};
  }
};

/// The grid is TokenPieces and then, if it sorts, a warp for each expert.
struct RouteParams {
  static constexpr int kMostChoicesToSort = 512;

  TokenRouting job;
  bool sorts;
};
extern const Kernel<RouteParams> kRouteTokensKernel;

/// The grid is TokenPieces.
extern const KernelPerType<Combination> kCombineKernels;

}  // namespace octile::detail
