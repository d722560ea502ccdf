// What lets code compile for both the CPU and the GPU.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define OCTILE_PORTABLE __host__ __device__ __forceinline__
#else
#define OCTILE_PORTABLE inline
#endif

#ifdef __CUDA_ARCH__
#define OCTILE_UNROLL _Pragma("unroll")
#else
#define OCTILE_UNROLL
#endif

namespace octile::detail {

inline constexpr int kWarpSize = 32;

/// A scale covers 2^7 = 128 elements of K, and as many rows if it is per block.
inline constexpr int kBlockShift = 7;
inline constexpr int kBlock = 1 << kBlockShift;

template <class T>
OCTILE_PORTABLE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OCTILE_PORTABLE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
OCTILE_PORTABLE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T, class U>
OCTILE_PORTABLE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
OCTILE_PORTABLE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace octile::detail
