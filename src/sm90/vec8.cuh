// Eight consecutive elements: what one thread converts and moves as a single aligned vector.
#pragma once

#include "core/matrix.h"
#include "sm90/warp.cuh"

namespace octile::detail {

using Vec8 = float[kVecSize];

/// Two BF16 or FP16 values in one register.
template <DType kType>
OCTILE_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (kType == DType::kBFloat16) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
}

template <DType kType>
OCTILE_DEVICE float2 unpack_pair(uint32_t pair) {
  if constexpr (kType == DType::kBFloat16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    return __half22float2(bit_cast<__half2>(pair));
  }
}

template <DType kType>
OCTILE_DEVICE uint4 pack_halves(const float* values) {
  return {pack_pair<kType>(values[0], values[1]), pack_pair<kType>(values[2], values[3]),
          pack_pair<kType>(values[4], values[5]), pack_pair<kType>(values[6], values[7])};
}

template <DType kType>
OCTILE_DEVICE void unpack_halves(uint4 packed, Vec8& values) {
  const uint32_t pairs[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_pair<kType>(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

OCTILE_DEVICE void unpack_quads(float4 low, float4 high, Vec8& values) {
  const Vec8 all = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] = all[i];
}

OCTILE_DEVICE uint2 pack_e4m3(const Vec8& values) {
  return {__nv_fp8x4_e4m3(float4{values[0], values[1], values[2], values[3]}).__x,
          __nv_fp8x4_e4m3(float4{values[4], values[5], values[6], values[7]}).__x};
}

/// Stores up to `count` packed values, as one vector if they are whole and aligned.
OCTILE_DEVICE void store_e4m3(uint8_t* target, int64_t stride, uint2 packed, int count,
                              bool is_whole) {
  if (is_whole) {
    *reinterpret_cast<uint2*>(target) = packed;
  } else {
#pragma unroll 1
    for (int i = 0; i < lesser(count, int{kVecSize}); ++i)
      target[i * stride] = __byte_perm(packed.x, packed.y, i);
  }
}

OCTILE_DEVICE void load_vec8(const void* data, int64_t index, DType dtype, Vec8& values) {
  if (dtype == DType::kFloat32) {
    const auto* quads = reinterpret_cast<const float4*>(static_cast<const float*>(data) + index);
    unpack_quads(quads[0], quads[1], values);
  } else if (dtype == DType::kFloat8E4M3) {
    const auto packed = *reinterpret_cast<const uint2*>(static_cast<const uint8_t*>(data) + index);
    unpack_quads(static_cast<float4>(bit_cast<__nv_fp8x4_e4m3>(packed.x)),
                 static_cast<float4>(bit_cast<__nv_fp8x4_e4m3>(packed.y)), values);
  } else {
    const auto packed = *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(data) + index);
    dtype == DType::kBFloat16 ? unpack_halves<DType::kBFloat16>(packed, values)
                              : unpack_halves<DType::kFloat16>(packed, values);
  }
}

OCTILE_DEVICE void store_vec8(void* data, int64_t index, DType dtype, const Vec8& values) {
  if (dtype == DType::kBFloat16) {
    *reinterpret_cast<uint4*>(static_cast<uint16_t*>(data) + index) =
        pack_halves<DType::kBFloat16>(values);
  } else if (dtype == DType::kFloat16) {
    *reinterpret_cast<uint4*>(static_cast<uint16_t*>(data) + index) =
        pack_halves<DType::kFloat16>(values);
  } else if (dtype == DType::kFloat8E4M3) {
    *reinterpret_cast<uint2*>(static_cast<uint8_t*>(data) + index) = pack_e4m3(values);
  } else {
    auto* quads = reinterpret_cast<float4*>(static_cast<float*>(data) + index);
    quads[0] = {values[0], values[1], values[2], values[3]};
    quads[1] = {values[4], values[5], values[6], values[7]};
  }
}

/// Loads up to `count` elements in any strides, and zeros after them. `col` is a multiple of 8.
OCTILE_DEVICE void load_partial_vec8(const Matrix& matrix, int row, int col, int count,
                                     Vec8& values) {
  if (count >= kVecSize && matrix.has_aligned_vec8s()) {
    return load_vec8(matrix.data, matrix.offset(0, row, col), matrix.dtype, values);
  }
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] = i < count ? matrix.load(0, row, col + i) : 0.0F;
}

OCTILE_DEVICE void store_partial_vec8(const Matrix& matrix, int row, int col, int count,
                                      const Vec8& values) {
  if (count >= kVecSize && matrix.has_aligned_vec8s()) {
    return store_vec8(matrix.data, matrix.offset(0, row, col), matrix.dtype, values);
  }
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (i < count) matrix.store(0, row, col + i, values[i]);
  }
}

}  // namespace octile::detail
