// Inputs that wait in registers, unconverted, so that many loads can be in flight.
#pragma once

#include <cuda/std/type_traits>

#include "core/quantized.h"
#include "sm90/vec8.cuh"

namespace octile::detail {

/// Eight inputs, as they lie in memory. 16-bit ones stay packed, to leave room for more CTAs.
template <DType kType>
class PackedVec8 {
 public:
  OCTILE_DEVICE void load_vector(const Matrix& matrix, int64_t offset) {
    const auto* source =
        reinterpret_cast<const uint4*>(static_cast<const Element*>(matrix.data) + offset);
#pragma unroll
    for (int i = 0; i < kWords; i += 4) reinterpret_cast<uint4&>(words_[i]) = source[i / 4];
  }

  OCTILE_DEVICE void load_elements(const Matrix& matrix, int64_t offset, int count) {
    const Element* source = static_cast<const Element*>(matrix.data) + offset;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i, source += matrix.col_stride) {
      if (i < count) words_[i / kPerWord] |= uint32_t{*source} << (i % kPerWord * 16);
    }
  }

  OCTILE_DEVICE void store_vector(const Matrix& matrix, int64_t offset) const {
    auto* target = reinterpret_cast<uint4*>(static_cast<Element*>(matrix.data) + offset);
#pragma unroll
    for (int i = 0; i < kWords; i += 4) target[i / 4] = reinterpret_cast<const uint4&>(words_[i]);
  }

  OCTILE_DEVICE void store_elements(const Matrix& matrix, int64_t offset, int count) const {
    Element* target = static_cast<Element*>(matrix.data) + offset;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i, target += matrix.col_stride) {
      if (i < count) *target = static_cast<Element>(words_[i / kPerWord] >> (i % kPerWord * 16));
    }
  }

  /// Adds in FP32, and rounds to kType.
  OCTILE_DEVICE void add(const PackedVec8& other) {
#pragma unroll
    for (int i = 0; i < kVecSize; i += kPerWord) {
      const float sum = (*this)[i] + other[i];
      if constexpr (kPerWord == 1) {
        words_[i] = __float_as_uint(sum);
      } else {
        words_[i / 2] = pack_pair<kType>(sum, (*this)[i + 1] + other[i + 1]);
      }
    }
  }

  OCTILE_DEVICE float operator[](int i) const {
    if constexpr (kPerWord == 1) {
      return __uint_as_float(words_[i]);
    } else {
      const float2 pair = unpack_pair<kType>(words_[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    }
  }

  OCTILE_DEVICE void unpack(Vec8& values) const {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] = (*this)[i];
  }

  /// Keeps, in each place, the larger of this magnitude and the other's.
  OCTILE_DEVICE void raise_to(const PackedVec8& other) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = larger(words_[i], other.words_[i]);
  }

  [[nodiscard]] OCTILE_DEVICE uint32_t amax_bits() const {
    PackedVec8 all;
#pragma unroll
    for (const uint32_t word : words_) all.words_[0] = larger(all.words_[0], word);
    return greater(magnitude_bits(all[0]), magnitude_bits(all[kPerWord - 1]));
  }

 private:
  static constexpr int kPerWord = 4 / element_bytes(kType);
  static constexpr int kWords = kVecSize / kPerWord;
  using Element = cuda::std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;

  /// Of `magnitudes` and the magnitudes of `values`. A NaN is the largest.
  OCTILE_DEVICE static uint32_t larger(uint32_t magnitudes, uint32_t values) {
    if (kPerWord == 2) return __vmaxu2(magnitudes, values & 0x7FFF7FFF);
    return __float_as_uint(max_or_nan(__uint_as_float(magnitudes), fabsf(__uint_as_float(values))));
  }

  alignas(16) uint32_t words_[kWords] = {};
};

}  // namespace octile::detail
