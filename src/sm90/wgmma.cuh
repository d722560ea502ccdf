// Asynchronous warpgroup matrix multiplication from shared memory.
//
// Of a 64 x W result, warp w of the group holds rows 16w to 16w + 15. Within those, lane l holds
// for each j < W / 8:
//
//     d[4j], d[4j + 1]        row l / 4,      columns 8j + 2 (l % 4) and the next
//     d[4j + 2], d[4j + 3]    row l / 4 + 8,  the same columns
#pragma once

#include "sm90/shared_memory.h"
#include "sm90/wgmma_instruction.cuh"

namespace octile::detail {

/// Where a K-major matrix starts.
class MatrixDescriptor {
 public:
  OCTILE_DEVICE explicit MatrixDescriptor(const void* matrix)
      : start_(uniform((shared_address(matrix) & kAddressMask) / kUnitBytes)) {}

  OCTILE_DEVICE MatrixDescriptor operator+(uint32_t bytes) const {
    MatrixDescriptor moved = *this;
    moved.start_ += bytes / kUnitBytes;
    return moved;
  }

  /// For 128-byte swizzled rows.
  [[nodiscard]] OCTILE_DEVICE uint64_t of_swizzled_rows() const {
    constexpr uint64_t kStrideOfEightRows = uint64_t{kSwizzleBytes / kUnitBytes} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kStrideOfEightRows | start_;
  }

  /// For rows of 16 bytes. The step to the next 16 of K is zero, so a wgmma reads them twice.
  [[nodiscard]] OCTILE_DEVICE uint64_t of_repeated_rows() const {
    constexpr uint64_t kStrideOfEightRows = uint64_t{8} << 32;
    return kStrideOfEightRows | start_;
  }

 private:
  static constexpr uint32_t kUnitBytes = 16;
  static constexpr uint32_t kAddressMask = 0x3FFFF;  // drops the CTA's rank in its cluster

  uint32_t start_;  // only this half ever changes, so moving is one 32-bit add
};

/// Stops the compiler from moving work on these registers across this point.
template <int kCount>
OCTILE_DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

/// Starts the wgmmas that `issue` asks for. Their results must have been pinned.
template <class Issue>
OCTILE_DEVICE void start_wgmmas(Issue issue) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Their results must be pinned again.
OCTILE_DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

/// `dots = left * right.T`, over one stage's 128 bytes of K.
template <DType kOperands, int kCount>
OCTILE_DEVICE void issue_dots(float (&dots)[kCount], MatrixDescriptor left,
                              MatrixDescriptor right) {
  constexpr int kBytesPerWgmma = 32;
#pragma unroll
  for (int k = 0; k < kSwizzleRowBytes; k += kBytesPerWgmma) {
    wgmma<2 * kCount, kOperands>(dots, (left + k).of_swizzled_rows(),
                                 (right + k).of_swizzled_rows(), /*add=*/k);
  }
}

/// `products = 2 * left * right.T`, over rows of four TF32 values.
template <int kCount>
OCTILE_DEVICE void issue_outer_product(float (&products)[kCount], MatrixDescriptor left,
                                       MatrixDescriptor right) {
  wgmma<2 * kCount, DType::kFloat32>(products, left.of_repeated_rows(), right.of_repeated_rows(),
                                     /*add=*/0);
}

/// The bits of a float that the tensor cores read as TF32.
OCTILE_DEVICE float tf32_part(float value) {
  return __uint_as_float(__float_as_uint(value) & ~0x1FFFU);
}

}  // namespace octile::detail
