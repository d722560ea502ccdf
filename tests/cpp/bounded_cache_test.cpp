#include "host/bounded_cache.h"

#include <gtest/gtest.h>

namespace octile::test {
namespace {

constexpr int kCapacity = 1000;

struct CountingCache {
  detail::BoundedCache<int, int> cache{kCapacity};
  int misses = 0;

  void get(int key) {
    const auto make = [&] {
      ++misses;
      return 3 * key;
    };
    ASSERT_EQ(cache.get(key, make), 3 * key);
    ASSERT_LE(cache.size(), kCapacity);
  }
};

TEST(BoundedCache, KeepsWhatIsInUseHoweverManyKeysPass) {
  constexpr int kInUse = 10;
  constexpr int kPassing = 100 * kCapacity;
  CountingCache counting;
  for (int key = 0; key < kPassing; ++key) {
    counting.get(key);
    counting.get(-1 - key % kInUse);
  }
  // One is lost only if the search lands on it twice between two of its uses.
  EXPECT_LT(counting.misses - kPassing - kInUse, kPassing / 1000);
}

TEST(BoundedCache, KeepsMostOfACycleThatIsTooLong) {
  constexpr int kCycle = kCapacity * 11 / 10;
  CountingCache counting;
  for (int step = 0; step < 10 * kCycle; ++step) counting.get(step % kCycle);
  EXPECT_LT(counting.misses - kCycle, 9 * kCycle / 3);
}

}  // namespace
}  // namespace octile::test
