// Reading and writing one element of any supported type as a float.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstring>

#include "core/portable.h"
#include "octile/dtype.h"

namespace octile::detail {

inline constexpr float kE4M3Max = 448.0F;
// NVRTC has no <cfloat>.
inline constexpr float kFloatMax = 0x1.FFFFFEp127F;
inline constexpr float kLeastNormalFloat = 0x1p-126F;

OCTILE_PORTABLE constexpr int element_bytes(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
    case DType::kFloat16: return 2;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat64:
    case DType::kInt64: return 8;
    default: return 1;
  }
}

template <class To, class From>
OCTILE_PORTABLE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(to));
  return to;
}

OCTILE_PORTABLE float decode_e8m0(uint32_t exponent) {
  // The top bit of the mantissa turns 0 into 2^-127, and 255 from infinity into NaN.
  const bool is_extreme = exponent == 0 || exponent == 0xFF;
  return bit_cast<float>(exponent << 23 | (is_extreme ? 0x00400000U : 0U));
}

/// Loads a scale, a bias or an unquantized value.
OCTILE_PORTABLE float load_float(const void* data, int64_t index, DType dtype) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == DType::kBFloat16) return static_cast<const __nv_bfloat16*>(data)[index];
  if (dtype == DType::kFloat16) return static_cast<const __half*>(data)[index];
  if (dtype == DType::kFloat8E8M0) return decode_e8m0(static_cast<const uint8_t*>(data)[index]);
  return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(data)[index]);
}

/// Rounds to nearest even. e4m3 saturates; the other types overflow to infinity.
OCTILE_PORTABLE void store_float(void* data, int64_t index, DType dtype, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DType::kBFloat16) {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  } else if (dtype == DType::kFloat16) {
    static_cast<__half*>(data)[index] = __float2half_rn(value);
  } else {
    static_cast<__nv_fp8_e4m3*>(data)[index] = __nv_fp8_e4m3(value);
  }
}

}  // namespace octile::detail
