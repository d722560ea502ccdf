// The overlap checks may be cautious, but must never miss a shared byte.
#include "check/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "support/oracle.h"
#include "support/random.h"

namespace octile::test {
namespace {

using detail::may_overlap;
using detail::may_overlap_itself;

constexpr unsigned kSeeds = 20000;

/// Only its addresses are used.
std::array<std::byte, 1 << 14> arena;

TensorView random_view(Random& random) {
  TensorView tensor{.dtype = random.pick({DType::kFloat8E4M3, DType::kBFloat16, DType::kFloat32}),
                    .rank = random.between(0, 3)};
  tensor.data = &arena[arena.size() / 2 + random.between(0, 40)];
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = random.one_in(30) ? 0 : random.between(1, 4);
    tensor.strides[axis] = random.pick({0, 1, 1, 2, 3, 4, 8, 8, 16, 17, 32});
    if (random.one_in(4)) tensor.strides[axis] *= -1;
  }
  return tensor;
}

/// The address of each byte of each element, in order and with repeats.
std::vector<intptr_t> bytes_in(const TensorView& tensor) {
  const int width = bytes_of(tensor.dtype);
  std::vector<intptr_t> bytes(width);
  for (int i = 0; i < width; ++i) bytes[i] = reinterpret_cast<intptr_t>(tensor.data) + i;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    std::vector<intptr_t> spread;
    for (int i = 0; i < tensor.size(axis); ++i) {
      for (const intptr_t byte : bytes) spread.push_back(byte + i * tensor.stride(axis) * width);
    }
    bytes = spread;
  }
  std::ranges::sort(bytes);
  return bytes;
}

TEST(Overlap, ByteRangeIsTight) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const TensorView tensor = random_view(random);
    const std::vector bytes = bytes_in(tensor);
    const auto [begin, end] = detail::byte_range(tensor);
    ASSERT_EQ(begin, bytes.empty() ? end : bytes.front()) << "seed " << seed;
    ASSERT_EQ(end, bytes.empty() ? begin : bytes.back() + 1) << "seed " << seed;
  }
}

TEST(Overlap, NeverMissesASharedByte) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const TensorView a = random_view(random);
    const TensorView b = random_view(random);
    const std::vector bytes = bytes_in(a);
    const bool shared = std::ranges::find_first_of(bytes, bytes_in(b)) != bytes.end();
    ASSERT_TRUE(!shared || may_overlap(a, b)) << "seed " << seed;
  }
}

TEST(Overlap, NeverMissesARepeatedByte) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const TensorView tensor = random_view(random);
    const std::vector bytes = bytes_in(tensor);
    const bool repeated = std::ranges::adjacent_find(bytes) != bytes.end();
    ASSERT_TRUE(!repeated || may_overlap_itself(tensor)) << "seed " << seed;
  }
}

TEST(Overlap, IsExactForColumnSlicesOfOneMatrix) {
  constexpr int kWidth = 6;
  const auto slice = [](int begin, int end) {
    return view(&arena[begin * sizeof(float)], DType::kFloat32, Device::cpu(), {5, end - begin},
                {kWidth, 1});
  };
  for (int end = 1; end <= kWidth; ++end) {
    EXPECT_FALSE(may_overlap_itself(slice(0, end)));
    for (int begin = 0; begin < kWidth; ++begin) {
      EXPECT_EQ(may_overlap(slice(0, end), slice(begin, kWidth)), begin < end);
      EXPECT_EQ(may_overlap(slice(begin, kWidth), slice(0, end)), begin < end);
    }
  }
}

/// A few rows and columns of a matrix, perhaps transposed, flipped or with columns left out.
TensorView random_slice(Random& random, int pitch) {
  TensorView slice =
      view(&arena[arena.size() / 2 + random.between(0, 8 * pitch)], DType::kFloat8E4M3,
           Device::cpu(), {random.between(1, 6), random.pick({1, 1, 2, 3, 7})},
           {random.pick({pitch, pitch, 2 * pitch, -pitch}), random.pick({1, 1, 8})});
  if (random.one_in(4)) {
    std::swap(slice.shape[0], slice.shape[1]);
    std::swap(slice.strides[0], slice.strides[1]);
  }
  return slice;
}

TEST(Overlap, TheSweepAgreesWithComparingEveryPair) {
  int conflicts = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const int pitch = random.pick({16, 37, 64});
    std::vector<TensorView> views(random.between(0, 10));
    std::vector<detail::Access> accesses;
    for (TensorView& tensor : views) {
      tensor = random.one_in(8) ? random_view(random) : random_slice(random, pitch);
      accesses.push_back({&tensor, random.one_in(2)});
    }
    const auto conflict = [&](size_t i, size_t j) {
      return i != j && accesses[i].writes && may_overlap(views[i], views[j]);
    };
    if (const auto found = detail::find_conflict(accesses)) {
      ASSERT_TRUE(conflict(found->writer, found->other)) << "seed " << seed;
      ++conflicts;
      continue;
    }
    for (size_t i = 0; i < views.size(); ++i) {
      for (size_t j = 0; j < views.size(); ++j) ASSERT_FALSE(conflict(i, j)) << "seed " << seed;
    }
  }
  EXPECT_NEAR(1.0 * conflicts / kSeeds, 0.5, 0.3);  // both answers are common
}

}  // namespace
}  // namespace octile::test
