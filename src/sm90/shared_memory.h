// Barriers and swizzled matrices in shared memory, for the host code that lays them out too.
#pragma once

#include "core/portable.h"

namespace octile::detail {

/// An mbarrier. sm90/barrier.cuh has its operations.
struct Barrier {
  uint64_t state;
};

/// The 128-byte swizzle repeats every 8 rows, and a matrix must start where it does.
inline constexpr int kSwizzleRowBytes = 128;
inline constexpr int kSwizzleRows = 8;
inline constexpr int kSwizzleBytes = kSwizzleRows * kSwizzleRowBytes;

/// Where a byte of a row lies: the row's 16-byte units are permuted, to spread a column over banks.
OCTILE_PORTABLE constexpr int swizzled(int row, int byte) {
  return byte ^ (row % kSwizzleRows * 16);
}

}  // namespace octile::detail
