// A router's arithmetic. It uses only operations that IEEE 754 defines to the bit, so that the CPU
// and the GPU choose alike even between experts that are one rounding apart.
#pragma once

#include <cmath>

#include "core/numeric.h"

namespace octile::detail {

/// Beyond this, an exponential or its reciprocal is soon no normal float.
inline constexpr float kExpLimit = 87.0F;

/// For `x` up to kExpLimit. Within about one unit in the last place, but 0 below -kExpLimit.
OCTILE_PORTABLE float reproducible_exp(float x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the low bits
  const float rounded = fmaf(x, 0x1.715476p0F, kRounder);
  const float doublings = rounded - kRounder;
  // ln 2 comes in two parts, since one float has too few of its digits.
  const float rest = fmaf(doublings, 0x1.05C61p-29F, fmaf(doublings, -0x1.62E43p-1F, x));
  float series = fmaf(rest, 1.0F / 5040, 1.0F / 720);
  series = fmaf(series, rest, 1.0F / 120);
  series = fmaf(series, rest, 1.0F / 24);
  series = fmaf(series, rest, 1.0F / 6);
  series = fmaf(series, rest, 0.5F);
  series = fmaf(series, rest, 1.0F);
  series = fmaf(series, rest, 1.0F);
  const float result = series * bit_cast<float>((bit_cast<uint32_t>(rounded) + 127) << 23);
  return x < -kExpLimit ? 0.0F : result;
}

/// By Newton's method. A GPU's division has a branch, which keeps a lane's sigmoids from
/// overlapping.
OCTILE_PORTABLE float sigmoid(float logit) {
  const float divisor = 1.0F + reproducible_exp(-logit);
  auto result = bit_cast<float>(0x7EF311C7U - bit_cast<uint32_t>(divisor));  // within 5%
  OCTILE_UNROLL
  for (int step = 0; step < 3; ++step) result = fmaf(result, fmaf(-divisor, result, 1.0F), result);
  return logit < -kExpLimit ? 0.0F : result;
}

/// A softmax before its division. If the largest logit is not finite, every term is NaN.
OCTILE_PORTABLE float softmax_term(float logit, float largest) {
  return reproducible_exp(logit - (fabsf(largest) <= kFloatMax ? largest : NAN));
}

/// An integer in the order of the floats, since a warp finds the largest integer in one step.
using Rank = uint32_t;
/// Below every float's rank: for an expert that does not exist, or cannot be chosen any more.
inline constexpr Rank kUnranked = 0;

/// Both zeros are equal, and so are all NaNs, which rank above infinity.
OCTILE_PORTABLE Rank rank_of(float value) {
  constexpr uint32_t kSign = 0x80000000;
  const auto bits = bit_cast<uint32_t>(value + 0.0F);
  if (std::isnan(value)) return ~Rank{0};
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

OCTILE_PORTABLE float value_of(Rank rank) {
  constexpr uint32_t kSign = 0x80000000;
  return bit_cast<float>((rank & kSign) != 0 ? rank ^ kSign : ~rank);
}

/// The two highest of some ranks, which may be equal.
struct BestTwo {
  Rank first = kUnranked;
  Rank second = kUnranked;

  OCTILE_PORTABLE void add(Rank rank) {
    second = greater(second, lesser(first, rank));
    first = greater(first, rank);
  }
};

}  // namespace octile::detail
